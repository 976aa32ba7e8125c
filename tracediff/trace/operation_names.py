"""One vocabulary for the operations of every framework."""

import re
from functools import cache

GIVEN, CALL, BACKWARD, UPDATE = "given", "call", "backward", "update"
"""No framework's: a tensor of unknown origin, a call whose inside was not seen, and training."""
NUMPY = "numpy"
"""All that NumPy did to make a result."""

_OPERATOR = re.compile(r"__[ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)__")
_SYNONYMS = {
    "cast": "to astype type type_as float double half bfloat16 long int bool",
    "concatenate": "cat concat",
    "copy": "clone contiguous cpu cuda array asarray tensor as_tensor from_numpy",
    "div": "truediv divide true_divide",
    "clip": "clamp",
    "detach": "stop_gradient data",
    "expand": "expand_as broadcast_to",
    "index": "getitem select narrow",
    "matmul": "bmm mm dot dot_general",
    "mul": "multiply",
    "neg": "negative",
    "pow": "power",
    "reshape": "view view_as reshape_as flatten unflatten ravel squeeze unsqueeze expand_dims",
    "split": "chunk unbind tensor_split",
    "sub": "subtract rsub",
    "transpose": "permute swapaxes moveaxis movedim t T mT",
}
_SHARED = {word: name for name, words in _SYNONYMS.items() for word in words.split()}

COPIES = frozenset({"cast", "copy", "detach"})
MOVES = COPIES | {"expand", "index", "reshape", "split", "transpose"}
"""They compute nothing."""
_PRODUCT = re.compile("matmul|linear|addmm|baddbmm|einsum|tensordot|conv(?!ert)")


def is_product(name: str) -> bool:
    """Of matrices, or a convolution."""
    return bool(_PRODUCT.search(name))


@cache
def shared_name(name: str) -> str:
    """`Tensor.mul_`, `mx.multiply` and `*` are all `mul`."""
    plain = operator[1] if (operator := _OPERATOR.fullmatch(name)) else name.strip("_")
    return _SHARED.get(plain, plain)
