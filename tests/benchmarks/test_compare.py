from benchmarks.compare import Cell, columns_of


def test_a_peer_with_wrong_ids_is_shown_and_does_not_count():
    columns = columns_of(Cell(1, {"gputok": [300], "quick": [400], "exact": [150], "slow": [5]}, {"quick"}))
    assert (columns["which"], columns["ratio"]) == ("exact", 2)
    assert columns["others"] == "quick 400 (wrong ids), slow 5"


def test_less_time_is_better():
    columns = columns_of(Cell(-1, {"gputok": [100], "quick": [200], "slow": [900]}))
    assert (columns["which"], columns["ratio"]) == ("quick", 2)
