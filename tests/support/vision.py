"""Tiny random vision checkpoints, saved by transformers, and what transformers makes of pictures with them."""

import copy
import json

import numpy as np
import torch
import transformers
from PIL import Image

import ggsmith

from .checkpoints import END, START, TEMPLATE, VOCAB, train_tokenizer
from .families import QWEN4
from .judges import F16_BOUND, logit_error, with_f32_cache

MARKER = "<__media__>"
F16_EMBEDDING_BOUND = 5e-3
F32_VISION_BOUND = 1e-5  # on embeddings and logits. These models are tamer than the text families'

_TEXT = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_TEXT |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"image_size": 56, "patch_size": 14}
_SQUARE = {"height": 56, "width": 56}
_CROPPED = {"size": {"shortest_edge": 56}, "crop_size": _SQUARE}
_GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
_CLIP = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER | {"model_type": "clip_vision_model"}}
_SIGLIP = {
    "text_config": _TEXT | {"model_type": "qwen2"},
    "vision_config": _TOWER | {"model_type": "siglip_vision_model"},
    "vision_feature_select_strategy": "full",
    "vision_feature_layer": -1,
}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [2, 3, 3]}}
_QWEN_SIZES = {"size": {"shortest_edge": 56 * 56, "longest_edge": 280 * 280}}
_QWEN_TOKENS = {"image_token_id": "<|image_pad|>", "vision_start_token_id": "<|vision_start|>"}
_QWEN_TOKENS |= {"vision_end_token_id": "<|vision_end|>", "video_token_id": "<|video_pad|>"}
_INTERLEAVED = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN3_TEXT = _TEXT | {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": _INTERLEAVED}
_QWEN3_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 52, "out_hidden_size": 64, "num_heads": 2}
_QWEN3_TOWER |= {"num_position_embeddings": 8 * 8}
_QWEN3_PROCESSOR = {"size": {"shortest_edge": 64 * 64, "longest_edge": 320 * 320}, "patch_size": 16}
_QWEN3_PROCESSOR |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN3_5_TEXT = _QWEN3_TEXT | {"num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 32}
_QWEN3_5_TEXT |= {"rope_parameters": _INTERLEAVED | {"partial_rotary_factor": 0.5}}
_QWEN3_5_TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5_TEXT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN3_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_TILE_TOKENS += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_GEMMA_TEXT = _TEXT | {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4_TEXT = _GEMMA_TEXT | {"global_head_dim": 32, "final_logit_softcapping": 30.0, "pad_token_id": 0}
_GEMMA4_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 4}
_GEMMA4_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 210}
_GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70}
_GEMMA_TOKENS = {
    "Gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "Gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
}
_CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40, "pan_and_scan_max_num_crops": 4}
_CROPS |= {"pan_and_scan_min_ratio_to_activate": 1.2}
_PIXTRAL_TOWER = _TOWER | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 280}
_PIXTRAL_TOKENS = ["[IMG_BREAK]", "[IMG_END]"]

# The model type, the config, and the image processor with its settings.
KINDS = {
    "llava-clip": ("llava", _CLIP, "CLIP", _CROPPED),
    "llava-padded": ("llava", _CLIP, "Llava", _CROPPED | {"do_pad": True}),
    "llava-siglip": ("llava", _SIGLIP, "Siglip", {"size": _SQUARE}),
    "llava-1.6-clip": ("llava_next", _CLIP | _GRIDS, "LlavaNext", _CROPPED | _GRIDS),
    "llava-1.6-siglip": ("llava_next", _SIGLIP | _GRIDS, "LlavaNext", _CROPPED | _GRIDS),
    "qwen2-vl": (
        "qwen2_vl",
        {
            "text_config": _TEXT | _SECTIONS,
            "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "mlp_ratio": 3},
        },
        "Qwen2VL",
        _QWEN_SIZES,
    ),
    "qwen2.5-vl": (  # in the 3B's shape: tied, and with three different widths
        "qwen2_5_vl",
        {
            "tie_word_embeddings": True,
            "text_config": _TEXT | _SECTIONS,
            "vision_config": {"depth": 4, "hidden_size": 32, "intermediate_size": 52, "out_hidden_size": 64}
            | {"num_heads": 2, "fullatt_block_indexes": [1, 3]},
        },
        "Qwen2VL",
        _QWEN_SIZES,
    ),
    "qwen3-vl": (
        "qwen3_vl",
        {
            "tie_word_embeddings": True,
            "text_config": _QWEN3_TEXT,
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        },
        "Qwen2VL",
        _QWEN3_PROCESSOR,
    ),
    "qwen3.5": ("qwen3_5", {"text_config": _QWEN3_5_TEXT, "vision_config": _QWEN3_TOWER}, "Qwen2VL", _QWEN3_PROCESSOR),
    "gemma3": (  # its window is shorter than a picture
        "gemma3",
        {"text_config": _GEMMA_TEXT, "vision_config": _TOWER | {"patch_size": 7}, "mm_tokens_per_image": 16},
        "Gemma3",
        {"size": _SQUARE},
    ),
    "gemma4": (  # as in the 31B
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4_TOWER | {"standardize": True},
        },
        "Gemma4",
        _GEMMA4_PROCESSOR,
    ),
    "mistral3": (
        "mistral3",
        {
            "tie_word_embeddings": False,
            "text_config": _TEXT | {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
            "vision_config": _PIXTRAL_TOWER,
        },
        "Pixtral",
        {"size": {"longest_edge": 280}, "patch_size": 14},
    ),
    "smolvlm": (
        "idefics3",
        {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER, "scale_factor": 2},
        "Idefics3",
        {"size": {"longest_edge": 168}, "max_image_size": {"longest_edge": 56}},
    ),
}
# Other forms of those families, which only their own tests take.
FORMS = {
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        {
            "text_config": _QWEN3_TEXT | _QWEN3_EXPERTS,
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [2, 0]},
        },
        "Qwen2VL",
        _QWEN3_PROCESSOR,
    ),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        {
            "text_config": _QWEN3_5_TEXT | _QWEN3_EXPERTS | {"shared_expert_intermediate_size": 32},
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [1]},  # which Qwen3.5 does not read
        },
        "Qwen2VL",
        _QWEN3_PROCESSOR,
    ),
    "qwen4": (
        "qwen4_exp",
        {
            "text_config": _QWEN3_5_TEXT
            | _QWEN3_EXPERTS
            | QWEN4
            | {"shared_expert_intermediate_size": 32, "ple_layer_ids": [1]},
            "vision_config": _QWEN3_TOWER,
        },
        "Qwen2VL",
        _QWEN3_PROCESSOR,
    ),
    "pixtral": (
        "llava",
        {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _PIXTRAL_TOWER | {"patch_size": 16, "image_size": 256, "hidden_act": "gelu"},
            "vision_feature_select_strategy": "full",
            "vision_feature_layer": -1,
        },
        "Pixtral",
        {"size": {"longest_edge": 256}},
    ),
    "gemma3-crops": (*KINDS["gemma3"][:3], {"size": _SQUARE} | _CROPS),
    "gemma4-small": (  # as in E2B
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB},
            "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
        },
        "Gemma4",
        _GEMMA4_PROCESSOR,
    ),
    "gemma4-unified": (
        "gemma4_unified",
        {
            "text_config": _GEMMA4_TEXT,
            "vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 70},
        },
        "Gemma4",
        _GEMMA4_PROCESSOR,
    ),
}


def picture(width, height, seed=0):
    """Blocks of colour under noise, so that both a wrong place and a wrong filter show."""
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 190, (height // 11 + 1, width // 11 + 1, 3)).repeat(11, 0).repeat(11, 1)
    return Image.fromarray((blocks[:height, :width] + generator.integers(0, 66, (height, width, 3))).astype(np.uint8))


def _randomize_gemmas_parts(model):
    """Its bounds cut off a good share of the values, and differ from each other."""
    for name, tensor in (*model.named_buffers(), *model.named_parameters()):
        if name.endswith(("put_min", "put_max")):
            tensor.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.uniform_(0.5, 2)
        elif name.endswith(("position_embedding_table", "embed_vision.pos_embedding")):
            tensor.normal_(std=0.3)
        elif name.endswith("q_norm.weight") and "Gemma4" in type(model).__name__:  # its scores have no other scale
            tensor.mul_(0.25)


def _tame_delta_nets(model):
    """With transformers' first values a state forgets at once, so a head's output may be nearly 0 before its norm. One
    rounding of the picture's tokens then moves transformers' own logits by 2e-5."""
    for name, tensor in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            tensor.uniform_(-5, -2)
        elif name.endswith("linear_attn.dt_bias"):
            tensor.normal_()
        elif name.endswith("linear_attn.norm.weight"):
            tensor.mul_(0.25)


def randomize(model, seed=7):
    """Every product keeps its input's size and every vector is uneven, so that each part moves the result."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        _randomize_gemmas_parts(model)
        _tame_delta_nets(model)
    return model.eval()


def save_tokenizer(folder, special_tokens):
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def save_vision(folder, kind, seed=7, processor_changes=None, **changes):
    model_type, config, processor, settings = copy.deepcopy((KINDS | FORMS)[kind])
    named = _QWEN_TOKENS if processor == "Qwen2VL" else {"image_token_id": "<image>"}
    if processor in _GEMMA_TOKENS:
        named = {f"{role}_id": text for role, text in _GEMMA_TOKENS[processor].items()}
    if processor == "Gemma4":
        named |= {"video_token_id": "<|video|>", "audio_token_id": "<|audio|>"}
    if processor == "Pixtral":
        named = {"image_token_index": "[IMG]"}
    folder.mkdir(exist_ok=True)
    others = {"Idefics3": _TILE_TOKENS, "Pixtral": _PIXTRAL_TOKENS}.get(processor, [])
    tokenizer = save_tokenizer(folder, [*named.values(), *others])
    config |= {name: tokenizer.token_to_id(text) for name, text in named.items()} | {"pad_token_id": None}
    for name, value in changes.items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(model_type, **config)
    )
    randomize(model, seed).to(torch.bfloat16).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**settings | (processor_changes or {})).save_pretrained(
        folder
    )
    return folder


def save_long_gemma(folder, kind):
    """A picture has more tokens than a batch, and than a window."""
    text = {"sliding_window": 100, "max_position_embeddings": 4096, "num_hidden_layers": 4}
    text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if kind == "gemma3":
        tower = {"image_size": 96, "patch_size": 4, "num_hidden_layers": 1}
        changes = {"mm_tokens_per_image": 576, "processor_changes": {"size": {"height": 96, "width": 96}}}
    else:
        tower = {"pooling_kernel_size": 2, "num_hidden_layers": 1}
        changes = {"processor_changes": {"pooling_kernel_size": 2, "max_soft_tokens": 560}}
        text |= {"num_kv_shared_layers": 2}
    return save_vision(folder, kind, text_config=text, vision_config=tower, **changes)


class Source:
    """The checkpoint in transformers, with its own processor."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        name = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
        self.images = getattr(transformers, f"{name.removesuffix('Pil')}Pil").from_pretrained(folder)
        if self.model.config.model_type == "mistral3":  # it squeezes a dimension that a picture of one token needs
            self.model.model.multi_modal_projector.register_forward_hook(lambda *call: call[2][None])

    def _qwen_inputs(self, text, pictures):
        """Its processor's class needs torchvision, for videos."""
        inputs = dict(self.images(pictures, return_tensors="pt"))
        for count in inputs["image_grid_thw"].prod(1) // 4:
            text = text.replace(MARKER, f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>", 1)
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == self.model.config.image_token_id).int()}

    def _gemma3_inputs(self, text, pictures):
        """Its processor takes pan and scan only from the call."""
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer.backend_tokenizer, extra_special_tokens=_GEMMA_TOKENS["Gemma3"]
        )
        tokens = self.model.config.mm_tokens_per_image
        processor = transformers.Gemma3Processor(self.images, tokenizer, image_seq_length=tokens)
        crops = {name: getattr(self.images, name) for name in _CROPS} if self.images.do_pan_and_scan else {}
        text = text.replace(MARKER, "<start_of_image>")
        return dict(processor(text=text, images=[pictures], return_tensors="pt", **crops))

    def _gemma4_inputs(self, text, pictures):
        """Its processor's class needs torchvision. The unified one's patches are those of a whole token."""
        tower, options = self.model.config.vision_config, {}
        if self.model.config.model_type == "gemma4_unified":
            options = {"patch_size": tower.model_patch_size, "pooling_kernel_size": 1}
        inputs = dict(self.images(pictures, return_tensors="pt", **options))
        for count in inputs.pop("num_soft_tokens_per_image"):
            text = text.replace(MARKER, f"<|image>{'<|image|>' * count}<image|>", 1)
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        kinds = {"mm_token_type_ids": (ids == self.model.config.image_token_id).int()}
        if options:  # it has two masks, and docs/vision.md says which counts
            states, positions = torch.empty(*ids.shape, 0), torch.arange(ids.shape[1])[None]
            masks = self.model.create_masks_for_generate(self.model.config, states, None, None, positions, **kinds)
            inputs["attention_mask"] = masks
        return inputs | kinds | {"input_ids": ids}

    def _pixtral_inputs(self, text, pictures):
        """Its processor's class needs torchvision."""
        config = self.model.config
        side = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
        inputs = dict(self.images(pictures, patch_size=side, return_tensors="pt"))
        for rows, columns in (inputs["image_sizes"] // side).tolist():
            text = text.replace(MARKER, "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]", 1)
        return inputs | {"input_ids": self.tokenizer(text, return_tensors="pt").input_ids}

    def inputs(self, text, pictures):
        config, tower = self.model.config, self.model.config.vision_config
        if config.model_type.startswith("qwen"):
            return self._qwen_inputs(text, pictures)
        if config.model_type.startswith("gemma"):
            return (self._gemma3_inputs if config.model_type == "gemma3" else self._gemma4_inputs)(text, pictures)
        if tower.model_type == "pixtral":
            return self._pixtral_inputs(text, pictures)
        if config.model_type == "idefics3":
            tokens = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
            processor = transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=tokens)
        else:
            processor = (
                transformers.LlavaProcessor if config.model_type == "llava" else transformers.LlavaNextProcessor
            )(
                self.images,
                self.tokenizer,
                patch_size=tower.patch_size,
                vision_feature_select_strategy=config.vision_feature_select_strategy,
                num_additional_image_tokens=int(tower.model_type.startswith("clip")),
            )
        return dict(processor(text=text.replace(MARKER, "<image>"), images=pictures, return_tensors="pt"))

    def answer(self, text, pictures):
        """The ids with -1 for the pictures' tokens, those tokens' embeddings, and the logits."""
        inputs, given = self.inputs(text, pictures), {}
        hook = self.model.get_decoder().register_forward_pre_hook(
            lambda module, arguments, named: given.update(named), with_kwargs=True
        )
        with hook, torch.no_grad():
            logits = self.model(**inputs).logits[0].numpy()
        is_pictured = (ids := inputs["input_ids"][0]) == self.model.config.image_token_id
        return ids.where(~is_pictured, -1).tolist(), given["inputs_embeds"][0][is_pictured].numpy(), logits


def embedding_error(got, want):
    """Of the worst token, over the size of that token."""
    assert got.shape == want.shape
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()


def stock_error(log_probabilities, logits):
    return logit_error(log_probabilities - log_probabilities.mean() + logits.mean(), logits)


def in_f32(folder, output):
    """The checkpoint in our engine, with F32 weights in both files and an F32 cache."""
    text = ggsmith.convert(folder, output / "f32.gguf", type="f32", mmproj_type="f32")
    return with_f32_cache(text, mmproj=output / "mmproj-f32.gguf")


def errors_of(model, answer, text, pictures):
    """In the pictures' embeddings and in the logits, against Source.answer."""
    ids, embeddings, logits = answer
    prompt = model.prompt(text, pictures)
    assert prompt.ids == ids
    in_embeddings = embedding_error(np.vstack([model.embed_image(each) for each in pictures]), embeddings)
    model.reset()
    return in_embeddings, logit_error(model.eval(prompt), logits)


def assert_sees_as_source(model, source, text, pictures, exact=None):
    """`exact` is the same model from `in_f32`, in which small faults show."""
    answer = source.answer(text, pictures)
    in_embeddings, in_logits = errors_of(model, answer, text, pictures)
    assert in_embeddings < F16_EMBEDDING_BOUND
    assert in_logits < F16_BOUND
    if exact:
        assert max(errors_of(exact, answer, text, pictures)) < F32_VISION_BOUND
