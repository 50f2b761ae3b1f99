"""All that an embedder or a reranker has around its layers: its keys, its tensors, and what llama.cpp lacks of it."""

from ...._errors import Error
from ...checkpoint import files
from ...checkpoint.config import Config
from ...checkpoint.sentence_modules import Modules, Settings, activation_name
from ...checkpoint.source import Folder
from ...checkpoint.tensor import Weights
from ...families.common.sizes import MAX_WIDTH, Sizes
from ...families.common.weight import Weight, module
from ...gguf.writer import Metadata
from .family import EncoderFamily

POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
RANK_POOLING = 4
FIRST_DENSE_NUMBER = 2
DENSE_PREFIX = "dense."  # before the number of a Dense module, in the usual names
_ONE_SCORE = "A reranker gives one score. Use a model with one label."


def _weights_in(source: Folder, folder: str) -> Weights:
    names = [f"{folder}model.safetensors", f"{folder}pytorch_model.bin"]
    if not any(map(source.find, names)):
        raise Error(f"{source.location} has no {names[0]}, the weights of one of its modules. Download that file.")
    return files.read_first(source, names)


class Head:
    def __init__(self, family: EncoderFamily, sizes: Sizes, modules: Modules, settings: Settings, ranks: bool) -> None:
        self._family, self._sizes, self.modules, self._settings = family, sizes, modules, settings
        self.keys: Metadata = {}
        self.weights: list[Weight] = []
        self.unknown_to_llama_cpp: list[str] = []  # parts without which it gives other results
        self.is_refused_by_llama_cpp = False
        self.has_sigmoid = False
        self.poolings = modules.poolings or [family.classifier_pooling(sizes.config) if ranks else "mean"]
        self._describe_pooling()
        width = self._describe_dense_layers()
        if ranks:
            self._describe_scores(width)
        else:
            self._describe_vectors(width)
        self._describe_prompts()

    def _describe_pooling(self) -> None:
        self._pooling_type = POOLING_TYPES.get(self.poolings[0], POOLING_TYPES["mean"])
        if len(self.poolings) > 1 or self.poolings[0] not in POOLING_TYPES:
            self.keys["ggsmith.poolings"] = self.poolings
            self.unknown_to_llama_cpp.append(f"the pooling {' and '.join(self.poolings)}")
        if not self.modules.pools_prompt:
            self.keys["ggsmith.pools_prompt"] = False
            self.unknown_to_llama_cpp.append("pooling without the prompt")

    def _describe_dense_layers(self) -> int:
        """Returns the width of their result."""
        dense, width = self.modules.dense, self._sizes.width * len(self.poolings)
        for number, layer in enumerate(dense, FIRST_DENSE_NUMBER):
            config, source, target = layer.config, f"{DENSE_PREFIX}{number}", f"dense_{number}"
            if config.get("in_features") != width:
                raise config.refusal("in_features", f"The module before it gives {width} values.")
            shape = (config.size("out_features", MAX_WIDTH), config.size("in_features", width))
            self.weights += module(f"{source}.linear", target, shape, config.flag("bias", True))
            if layer.norm_folder is not None:
                self.weights += module(f"{source}.norm", f"{target}_norm", shape[:1], bias=True)
            self.keys |= {f"{target}_feat_in": width, f"{target}_feat_out": int(shape[0])}
            width = int(shape[0])
        if any(layer.activation != "identity" for layer in dense):
            self.keys["ggsmith.dense_activations"] = [layer.activation for layer in dense]
            self.unknown_to_llama_cpp.append("the activations of the dense layers")
        is_like_embedding_gemma = len(dense) == len(self.weights) == 2 and width == self._sizes.width
        if dense and not (is_like_embedding_gemma and self._family.architecture == "gemma-embedding"):
            self.is_refused_by_llama_cpp = True
        return width

    def _describe_vectors(self, width: int) -> None:
        self.keys |= {"pooling_type": self._pooling_type, "ggsmith.normalizes": self.modules.normalizes}
        if (kept := self._settings.model.count("truncate_dim", 2**31 - 1, width)) < width:
            self.keys["ggsmith.vector_length"] = kept
            self.unknown_to_llama_cpp.append("truncate_dim")

    def _activation_field(self) -> tuple[Config, str]:
        """Each version of sentence-transformers has its own place for it."""
        config = self._sizes.config
        places = ((self._settings.model, "activation_fn"), (config.section("sentence_transformers"), "activation_fn"))
        oldest = (config, "sbert_ce_default_activation_function")
        return next(((holder, name) for holder, name in places if holder.get(name) is not None), oldest)

    def _describe_classifier(self) -> None:
        config, family = self._sizes.config, self._family
        if not family.classifier:
            raise config.refusal("architectures", f"GGUF's {family.architecture} has no reranker. Use an embedder.")
        labels = config.section("id2label").fields
        if config.get("num_labels", len(labels) or 2) != 1:
            raise config.refusal("id2label", _ONE_SCORE)
        self.weights = family.classifier(self._sizes)
        self.is_refused_by_llama_cpp = not family.llama_cpp_has_classifier

    def _describe_scores(self, width: int) -> None:
        if self.modules.ends_in_score and width != 1:
            raise self.modules.dense[-1].config.refusal("out_features", _ONE_SCORE)
        if not (self.modules.answers or self.modules.ends_in_score):
            self._describe_classifier()
        self.has_sigmoid = activation_name(*self._activation_field(), "Sigmoid", ("Identity", "Sigmoid")) == "sigmoid"
        self.keys |= {"pooling_type": RANK_POOLING, "ggsmith.score_has_sigmoid": self.has_sigmoid}
        if self.has_two_labels:
            self.keys["classifier.output_labels"] = ["yes", "no"]
        if self.has_sigmoid != self.has_two_labels:
            self.unknown_to_llama_cpp.append("the scores' activation, which keeps their order")
        if self._family.architecture == "modern-bert" or self.modules.ends_in_score:
            self.keys["classifier.pooling_type"] = self._pooling_type
        if self.poolings[0] != self._family.llama_cpp_classifier_pooling:
            self.unknown_to_llama_cpp.append("classifier_pooling")

    @property
    def has_two_labels(self) -> bool:
        """llama.cpp takes a softmax over this architecture's, which gives the sigmoid of their difference."""
        return self._family.architecture == "qwen3" and not self.modules.ends_in_score

    def _describe_prompts(self) -> None:
        prompts = {
            name: text for name, text in self._settings.prompts.items() if text or name not in ("query", "document")
        }
        if prompts:
            self.keys |= {"ggsmith.prompt_names": list(prompts), "ggsmith.prompts": list(prompts.values())}
        self.default_prompt: str = prompts.get(self._settings.default_prompt_name, "")
        if self.default_prompt:
            self.keys["ggsmith.default_prompt_name"] = self._settings.default_prompt_name

    def dense_weights(self, source: Folder) -> Weights:
        """By their usual names."""
        weights = Weights()
        for number, layer in enumerate(self.modules.dense, FIRST_DENSE_NUMBER):
            for folder in (layer.folder, layer.norm_folder):
                stored = {} if folder is None else _weights_in(source, folder)
                weights |= {f"{DENSE_PREFIX}{number}.{name}": tensor for name, tensor in stored.items()}
        return weights
