"""The short tower in PyTorch, with the pretrained weights frozen.

`es_acg.encoders.siglip_openvino.graph.build_short_tower` builds the same function for inference.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SiglipTextModel

from es_acg.encoders.siglip_openvino.layers import HEAD_COUNT, HEAD_SIZE
from es_acg.encoders.siglip_openvino.tokenizer import (
    EOS_TOKEN_ID,
    MAX_SUBJECT_TOKENS,
    PROMPT_PREFIX_IDS,
    SEQUENCE_LENGTH,
    SUBJECT_SLICE,
)

LORA_RANK = 8
# The positions that are computed, for subjects of 1 to 6 tokens. They were selected greedily. Position 31 attends to
# the last token, 33 to the one before it, and 42, 44, 62 and 36 to those before that. Position 63 is the output.
COMPUTED_POSITIONS = [
    [31, 53, 2, 40, 38, 54, 33, 28, 63],
    [31, 53, 33, 35, 2, 38, 28, 34, 63],
    [31, 53, 33, 42, 2, 19, 35, 40, 63],
    [31, 53, 33, 42, 44, 2, 62, 19, 63],
    [31, 53, 33, 42, 44, 62, 2, 28, 63],
    [31, 53, 33, 42, 44, 62, 36, 2, 63],
]


def compute_length_indices(token_ids: Tensor) -> Tensor:
    """Return the subject's token count minus 1 for each row of `token_ids`, of shape (text_count, 64)."""
    return (token_ids[:, SUBJECT_SLICE] != EOS_TOKEN_ID).sum(dim=1) - 1


class _FrozenLinear(torch.autograd.Function):
    """`inputs @ weight.T` through NumPy, whose BLAS takes a third less time than PyTorch's on an AMD CPU."""

    @staticmethod
    def forward(context, inputs: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight.numpy()
        return torch.from_numpy(inputs.detach().numpy() @ context.weight.T)

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(gradient.numpy() @ context.weight), None


class LoraLinear(nn.Module):
    """A frozen linear `layer` plus a low-rank update (Hu et al. 2021).

    The update is scaled by the statistics of the first batch, so that one learning rate suits all layers.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.input_mean = None
        self.down = nn.Parameter(torch.randn(LORA_RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, LORA_RANK))
        self.shift = nn.Parameter(torch.zeros(layer.out_features))

    def forward(self, hidden_states: Tensor) -> Tensor:
        inputs = hidden_states.flatten(0, -2)
        outputs = _FrozenLinear.apply(inputs, self.layer.weight)
        if self.input_mean is None:
            self.input_mean = inputs.detach().mean(dim=0)
            self.input_scale = inputs.detach().var(dim=0).mean().sqrt()
            self.output_scale = outputs.detach().var(dim=0).mean().sqrt()
        down, up, shift = self.compute_update().values()
        return (outputs + inputs @ down.T @ up.T + (self.layer.bias + shift)).unflatten(0, hidden_states.shape[:-1])

    def compute_update(self) -> dict[str, Tensor]:
        """Return the update with its scaling applied: `up @ down` adds to the weight, and `shift` to the bias."""
        down = self.down / self.input_scale
        up = self.up * self.output_scale
        return {"down": down, "up": up, "shift": self.shift * self.output_scale - up @ (down @ self.input_mean)}


class StudentModel(nn.Module):
    """The trainable short tower.

    Args:
        model: The pretrained text tower, which is modified in place.
        example_token_ids: Prompts of every subject length. Their mean keys and values initialize `static_kv_cache`.
    """

    def __init__(self, model: SiglipTextModel, example_token_ids: Tensor) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        computed_positions = torch.tensor(COMPUTED_POSITIONS)
        static_mask = torch.ones(MAX_SUBJECT_TOKENS, SEQUENCE_LENGTH).scatter(1, computed_positions, 0)
        example_weights = static_mask[compute_length_indices(example_token_ids)] + 1e-3
        self.static_kv_cache = nn.Parameter(_compute_mean_kv_cache(model, example_token_ids, example_weights))

        empty_prompt = PROMPT_PREFIX_IDS + [EOS_TOKEN_ID] * (SEQUENCE_LENGTH - len(PROMPT_PREFIX_IDS))
        self.initial_states = nn.Parameter(model.embeddings(torch.tensor([empty_prompt]))[0, computed_positions])

        key_count = SEQUENCE_LENGTH + computed_positions.shape[1]
        attention_bias = torch.zeros(MAX_SUBJECT_TOKENS, len(self.static_kv_cache), HEAD_COUNT, 1, key_count)
        # Mask the static entry of each position that has a computed one: in the first block, those of the subject.
        attention_bias[:, 1:, ..., :SEQUENCE_LENGTH] = 10 * (static_mask[:, None, None, None] - 1)
        attention_bias[:, 0, ..., SUBJECT_SLICE] = -100
        self.attention_bias = nn.Parameter(attention_bias)

        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear):
                model.set_submodule(name, LoraLinear(module))

    def forward(self, token_ids: Tensor) -> Tensor:
        length_indices = compute_length_indices(token_ids)
        blocks = self.model.encoder.layers
        hidden_states = self.initial_states[length_indices]
        context = self.model.embeddings(token_ids)[:, SUBJECT_SLICE]
        block_biases = self.attention_bias[length_indices].unbind(1)
        for block, kv_cache, attention_bias in zip(blocks, self.static_kv_cache, block_biases, strict=True):
            if block is blocks[-1]:
                hidden_states = hidden_states[:, -1:]
            hidden_states = hidden_states + _compute_attention(
                block.self_attn, block.layer_norm1(hidden_states), block.layer_norm1(context), kv_cache, attention_bias
            )
            context = hidden_states = hidden_states + block.mlp(block.layer_norm2(hidden_states))
        return functional.normalize(self.model.head(self.model.final_layer_norm(hidden_states[:, -1])))

    def export_parameters(self) -> dict[str, Tensor]:
        """Return the trained tensors, under the keys that `ShortTowerWeights` reads."""
        parameters = {}
        for name, module in self.model.named_modules():
            if isinstance(module, LoraLinear):
                parameters |= {f"{name}.{part}": tensor for part, tensor in module.compute_update().items()}
        parameters |= {"memory": self.static_kv_cache, "starts": self.initial_states, "leanings": self.attention_bias}
        return parameters


def _compute_attention(
    attention: nn.Module, hidden_states: Tensor, context: Tensor, kv_cache: Tensor, attention_bias: Tensor
) -> Tensor:
    """Attend to `kv_cache` and `context`. All texts share `kv_cache`, of shape (2, 64, 768), so it is not copied."""
    projections = attention.q_proj(hidden_states) / HEAD_SIZE**0.5, attention.k_proj(context), attention.v_proj(context)
    queries, keys, values = (tensor.unflatten(-1, (HEAD_COUNT, -1)) for tensor in projections)
    cached_keys, cached_values = kv_cache.unflatten(-1, (HEAD_COUNT, -1))
    scores = [torch.einsum("bqhd,khd->bhqk", queries, cached_keys), torch.einsum("bqhd,bkhd->bhqk", queries, keys)]
    probabilities = (torch.cat(scores, dim=-1) + attention_bias[..., : SEQUENCE_LENGTH + keys.shape[1]]).softmax(dim=-1)
    cached_output = torch.einsum("bhqk,khd->bqhd", probabilities[..., :SEQUENCE_LENGTH], cached_values)
    computed_output = torch.einsum("bhqk,bkhd->bqhd", probabilities[..., SEQUENCE_LENGTH:], values)
    return attention.out_proj((cached_output + computed_output).flatten(2))


def _compute_mean_kv_cache(model: SiglipTextModel, token_ids: Tensor, weights: Tensor) -> Tensor:
    """Return the mean keys and values, of shape (block_count, 2, 64, 768). `weights` has the shape of `token_ids`."""
    means = []

    def record_mean(_layer: nn.Module, _inputs: tuple, outputs: Tensor) -> None:
        means.append(torch.einsum("bp,bpc->pc", weights / weights.sum(dim=0), outputs))

    hooks = [
        layer.register_forward_hook(record_mean)
        for block in model.encoder.layers
        for layer in (block.self_attn.k_proj, block.self_attn.v_proj)
    ]
    model(token_ids)
    for hook in hooks:
        hook.remove()
    return torch.stack(means).unflatten(0, (-1, 2))
