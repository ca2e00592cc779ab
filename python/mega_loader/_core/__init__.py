"""Loading, prefetching and pushing: the Python face of the native module.

It imports none of the other sub-packages, and no framework until a call asks for one. Every call into the native
module is made inside a `Session`, which shows its progress and passes on its warnings.
"""
