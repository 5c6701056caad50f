"""ε for categorical columns, as an assignment of nodes to target counts."""
