"""``projection="each_step"``: the projection in the energy norm of the graph."""
