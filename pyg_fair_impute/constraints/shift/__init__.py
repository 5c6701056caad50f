"""``projection="once"``: the Euclidean projection, which shifts each group."""
