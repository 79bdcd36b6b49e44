"""Handles, and the rules by which PyTorch's ops run on them. `handle` explains the idea."""

from tierflow._tensor.dispatch import route
from tierflow._tensor.handle import Handle

# The rules make handles in turn, so the class cannot import them.
Handle.route = staticmethod(route)
