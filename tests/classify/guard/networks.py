"""A network that vetoes every frame, so that tests see the guard alone."""

from hitfinder.classify.weights_file import read_weights, write_weights


def write_veto_all_weights(path):
    """Write weights to `path` that call every frame blank and list no peak; return `path`."""
    metadata, tensors = read_weights("default")
    tensors = {name: tensor.copy() for name, tensor in tensors.items()}
    for layer in ("head.verdict.2", "head.together.2", "counter.visible.2"):
        tensors[f"{layer}.weight"][:] = 0
        tensors[f"{layer}.bias"][:] = -50
    tensors["head.verdict.2.bias"][0] = 50
    write_weights(path, metadata, tensors)
    return path
