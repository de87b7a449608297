"""The three levels (graph, kernel, program) and the expressions that they share."""
