"""The ε constraint: from an ``Estimate`` and the groups to a ``Correction``, by algorithm."""
