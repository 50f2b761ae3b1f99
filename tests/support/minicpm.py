"""MiniCPM-V 2.6 in PyTorch, since transformers has no class for it. It shares no code with ggsmith."""

import json
import math

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch import nn

from .checkpoints import END, START, VOCAB
from .vision import MARKER, randomize, save_tokenizer

PATCH, TABLE_SIDE, QUERIES, HEAD_SIZE, RESOLUTION, MOST_SLICES = 14, 70, 64, 128, 448, 9
_TEXT = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_TEXT |= {"bos_token_id": START, "eos_token_id": END}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": PATCH * TABLE_SIDE, "patch_size": PATCH}


def _waves(places, width):
    angles = torch.outer(places.float(), 10000 ** -(torch.arange(width // 2) / (width // 2)))
    return torch.cat([angles.sin(), angles.cos()], 1)


class Resampler(nn.Module):
    def __init__(self, tower_width, width):
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.empty(QUERIES, width)), nn.Parameter(torch.empty(width, width))
        self.kv_proj = nn.Linear(tower_width, width, bias=False)
        self.attn = nn.MultiheadAttention(width, width // HEAD_SIZE)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))

    def forward(self, features, rows, columns):
        values, (y, x) = (
            self.ln_kv(self.kv_proj(features)),
            torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T,
        )
        places = torch.cat([_waves(axis, values.shape[1] // 2) for axis in (x, y)], 1)
        return self.ln_post(self.attn(self.ln_q(self.query), values + places, values)[0]) @ self.proj


def _in_patches(width, height):
    """About the area of the square, at this ratio."""
    new_height = int(RESOLUTION / math.sqrt(width / height))
    return tuple(max(round(side / PATCH), 1) * PATCH for side in (int(new_height * (width / height)), new_height))


def views_of(image):
    """The overview, and the rows of slices."""
    (width, height), overview = image.size, image.resize(_in_patches(*image.size), Image.BICUBIC)
    ideal = min(math.ceil(width * height / RESOLUTION**2), MOST_SLICES)
    if ideal <= 1:
        return overview, []
    counts = [count for count in (ideal - 1, ideal, ideal + 1) if 1 < count <= MOST_SLICES]
    grids = [(across, count // across) for count in counts for across in range(1, count + 1) if count % across == 0]
    across, down = min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))
    w, h = _in_patches(max(round(width / across), 1), max(round(height / down), 1))
    whole = image.resize((w * across, h * down), Image.BICUBIC)
    return overview, [[whole.crop((x * w, y * h, x * w + w, y * h + h)) for x in range(across)] for y in range(down)]


class MiniCpm(nn.Module):
    def __init__(self):
        super().__init__()
        self.llm = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**_TEXT))
        tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**_TOWER, vision_use_head=False))
        self.vpm = getattr(tower, "vision_model", tower)
        self.resampler = Resampler(_TOWER["hidden_size"], _TEXT["hidden_size"])
        for parameter in randomize(self).parameters():  # not the buffers, which hold RoPE's frequencies
            parameter.data = parameter.data.bfloat16().float()

    def save(self, folder):
        tags = ["image", "slice", "image_id"]
        save_tokenizer(folder, ["<unk>", *(f"<{slash}{tag}>" for tag in tags for slash in ("", "/"))])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        config = self.llm.config.to_dict() | {"model_type": "minicpmv", "version": 2.6, "vision_config": _TOWER}
        config |= {"query_num": QUERIES, "image_size": RESOLUTION, "slice_config": {"max_slice_nums": MOST_SLICES}}
        config["auto_map"] = {"AutoModel": "modeling_minicpmv.MiniCPMV"}
        processor = {"scale_resolution": RESOLUTION, "norm_mean": [0.5] * 3, "norm_std": [0.5] * 3}
        for name, content in (("config", config), ("preprocessor_config", processor)):
            (folder / f"{name}.json").write_text(json.dumps(content))
        safetensors.torch.save_file(self.state_dict(), folder / "model.safetensors")
        return folder

    def _embed(self, view):
        pixels = torch.tensor(np.asarray(view)).permute(2, 0, 1) / 127.5 - 1
        patches = self.vpm.embeddings.patch_embedding(pixels)
        rows, columns = patches.shape[1:]
        y, x = (torch.arange(count) * TABLE_SIDE // count for count in (rows, columns))
        hidden = patches.flatten(1).T + self.vpm.embeddings.position_embedding(y[:, None] * TABLE_SIDE + x).flatten(
            0, 1
        )
        hidden = self.vpm.encoder(inputs_embeds=hidden[None]).last_hidden_state[0]
        return self.resampler(self.vpm.post_layernorm(hidden), rows, columns)

    @torch.no_grad()
    def answer(self, text, pictures, numbered=True):
        """As Source.answer."""
        run, embeddings = "<unk>" * QUERIES, []
        for number, (overview, rows) in enumerate(map(views_of, pictures)):
            slices = "\n".join(f"<slice>{run}</slice>" * len(row) for row in rows)
            text = text.replace(
                MARKER, f"<image_id>{number}</image_id>" * numbered + f"<image>{run}</image>{slices}", 1
            )
            embeddings += map(self._embed, [overview, *(view for row in rows for view in row)])
        ids = torch.tensor(self.tokenizer.encode(text).ids)
        inputs, is_pictured = self.llm.get_input_embeddings()(ids), ids == self.tokenizer.token_to_id("<unk>")
        inputs[is_pictured] = torch.cat(embeddings)
        logits = self.llm(inputs_embeds=inputs[None]).logits[0].numpy()
        return ids.where(~is_pictured, -1).tolist(), inputs[is_pictured].numpy(), logits
