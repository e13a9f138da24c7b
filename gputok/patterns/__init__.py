"""Regular expressions to automata, with the results of a backtracking matcher."""
