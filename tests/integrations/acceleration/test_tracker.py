from gputok.integrations.acceleration.tracker import FREE_BUILDS
from tests.integrations.acceleration.twins import DOCUMENTS, small


def test_a_tokenizer_that_keeps_changing_builds_tables_only_when_they_pay():
    twins, ran_on_gputok = small("gpt2"), []
    for number in range(FREE_BUILDS):
        twins.change(lambda t, number=number: t.add_tokens([f"<{number}>"]))
        ran_on_gputok.append(twins.call(DOCUMENTS[:20]))
    assert ran_on_gputok == [True] * (FREE_BUILDS - 1) + [False]  # `accelerate` made the first build.
    assert twins.call(DOCUMENTS * 4)


def test_going_back_and_forth_builds_nothing_more():
    twins = small("gpt2")
    for number in range(2 * FREE_BUILDS):
        twins.change(lambda t, number=number: setattr(t, "add_bos_token", number % 2 == 0))
        assert twins.call(DOCUMENTS[:20])
