"""Makes an importance matrix."""

from pathlib import Path

import torch

from ..._errors import naming_files, whole
from ..._generate.loaded_model import LoadedModel
from ..gguf.writer import Metadata
from ..options import FilePath, Progress
from ..output import check_output, output_path
from ..quantize.encoding import write_file
from ..quantize.importance import MODEL_KEY, fingerprint, imatrix_layout, recorded_name
from ..quantize.mixes import is_matrix
from ..texts import chunk_length, first_chunks
from .network import Network
from .ops import Values
from .plan import Part
from .stages import FEWEST_TOKENS, torch_threads

TOKENS_AT_ONCE = 8192


class _Sums:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.of: dict[str, tuple[Values, Values]] = {}

    def add(self, part: Part, inputs: Values) -> None:
        tensor = self._network.file.tensors[part.name]
        if not is_matrix(part.name, tensor.shape):
            return
        experts, (expert, past_its_start) = tensor.rows // tensor.shape[-2], divmod(part.first, tensor.shape[-2])
        if not past_its_start:
            zeros = (torch.zeros(experts, width, dtype=torch.float64) for width in (tensor.row_size, 1))
            squares, counts = self.of.setdefault(part.name, tuple(zeros))
            squares[expert] += inputs.square().sum(0, dtype=torch.float64).cpu()
            counts[expert] += len(inputs)

    def multiply(self, part: Part, inputs: Values) -> Values:
        self.add(part, inputs)
        return self._network.exactly(part, inputs)


@naming_files()
def write_imatrix(
    source: Path,
    text: Path,
    given: FilePath | None,
    most_chunks: int | None,
    length: int | None,
    force: bool,
    threads: int | None,
    progress: Progress,
    parse_special: bool = False,
) -> Path:
    output = output_path(given, "imatrix.gguf")
    with LoadedModel(source) as model:
        network, length = Network(source, model), chunk_length(model, whole("the chunks' length", length or 0))
        most_chunks = whole("the number of chunks", most_chunks or 0) or None
        chunks = first_chunks(model, text, length, FEWEST_TOKENS, most_chunks, parse_special)
    check_output(output, force, [*network.file.paths, text])
    sums, step = _Sums(network), max(TOKENS_AT_ONCE // length, 1)
    starts = range(0, len(chunks), step)
    with torch_threads(threads), torch.no_grad():
        for batch, at in enumerate(starts):
            memory = network.begin(chunks[at : at + step])
            for done, steps in enumerate(network.layers, batch * len(network.layers) + 1):
                memory = network.run(steps, memory, sums.multiply)
                progress("measuring", done, len(starts) * len(network.layers))
            # A tied output matrix also embeds, where all its columns count alike.
            if network.output and network.output.name == "output.weight":
                sums.add(network.output, network.output_inputs(memory))
    metadata: Metadata = {"imatrix.datasets": [recorded_name(text)]}
    metadata |= {
        "imatrix.chunk_count": len(chunks),
        "imatrix.chunk_size": length,
        MODEL_KEY: fingerprint(network.file.tensors),
    }
    layout = imatrix_layout({name: (a.numpy(), b.numpy()) for name, (a, b) in sums.of.items()}, metadata)
    write_file(output, layout, 1, force)
    return output
