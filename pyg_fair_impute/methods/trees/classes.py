"""The class paths in unversioned pickles of a fitted ``TreePropagation``, which must resolve.

``pipeline.records`` reads the attributes of their instances. New pickles do not contain them.
"""


class _Forest:
    pass


class _Tally:
    pass
