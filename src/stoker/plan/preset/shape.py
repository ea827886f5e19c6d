"""From a model's header to the planner's facts about it."""

from stoker.facts.model import ModelFacts
from stoker.facts.preset import Shape


def shape_of(facts: ModelFacts) -> Shape:
    def numbers(key: str) -> tuple[int, ...]:
        value = facts.hparams.get(key, ())
        items = value if isinstance(value, tuple) else (value,)
        return tuple(max(item, 0) for item in items if isinstance(item, int))

    def number(key: str) -> int:
        return max(numbers(key), default=0)

    kv_heads = numbers("attention.head_count_kv")
    return Shape(
        architecture=facts.architecture,
        block_count=number("block_count"),
        context_length=facts.context_length,
        expert_count=number("expert_count"),
        embedding_length=number("embedding_length"),
        heads=number("attention.head_count"),
        key_length=number("attention.key_length"),
        value_length=number("attention.value_length"),
        kv_heads=max(kv_heads, default=number("attention.head_count")),
        kv_heads_by_layer=kv_heads if len(kv_heads) > 1 else (),
        is_hybrid=any(key.startswith("ssm.") for key in facts.hparams),
        full_attention_interval=number("full_attention_interval"),
        ssm_conv=number("ssm.conv_kernel"),
        ssm_inner=number("ssm.inner_size"),
        ssm_state=number("ssm.state_size"),
        ssm_groups=number("ssm.group_count"),
        has_mtp_head=any(".nextn." in name for name in facts.tensors),
    )
