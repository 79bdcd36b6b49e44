"""Parameters and their gradients: taking them over, assigning to them, and giving them back."""

from tierflow._params.assign import replace_values
from tierflow._tensor.handle import Handle

# Assigning `data` may adopt a parameter anew, of which `_tensor` knows nothing.
Handle.assign = staticmethod(replace_values)
