"""The part of LocalAI's `backend.Backend` service that we use.

Only numbers and types go on the wire. A field that is not here is skipped, a map is a list of pairs, and an enum is an
int32. The names are LocalAI's, so that errors speak of fields that its users know.
"""

from types import SimpleNamespace
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "backend.Backend"

Message: TypeAlias = Any

# For each message and type, the fields' numbers. [] marks a list.
_FIELDS: dict[str, dict[str, dict[str, int]]] = {
    "Nothing": {},
    "Pair": {"string": {"key": 1, "value": 2}},
    "Count": {"string": {"key": 1}, "uint64": {"value": 2}},
    "Measure": {"string": {"key": 1}, "float": {"value": 2}},
    "Result": {"string": {"message": 1}, "bool": {"success": 2}},
    "ModelOptions": {
        "string": {"Model": 1, "ModelFile": 21, "ModelPath": 59, "MMProj": 41, "LoraAdapter": 36}
        | {"CacheTypeKey": 63, "CacheTypeValue": 64, "RopeScaling": 43, "DraftModel": 39},
        "string[]": {"LoraAdapters": 60, "Options": 62, "Overrides": 72},
        "int32": {"ContextSize": 2, "NGPULayers": 12, "Threads": 15},
        "float": {"LoraScale": 42, "RopeFreqBase": 17, "RopeFreqScale": 18}
        | {"YarnExtFactor": 44, "YarnAttnFactor": 45, "YarnBetaFast": 46, "YarnBetaSlow": 47},
        "float[]": {"LoraScales": 61},
    },
    "Turn": {
        "string": {"role": 1, "content": 2, "name": 3, "tool_call_id": 4, "reasoning_content": 5, "tool_calls": 6}
    },
    "PredictOptions": {
        "string": {"Prompt": 1, "Embeddings": 36, "ModelIdentity": 54, "NegativePrompt": 40}
        | {"Grammar": 29, "LogitBias": 23, "Tools": 48, "ToolChoice": 49},
        "string[]": {"StopPrompts": 13, "Images": 42, "Videos": 45, "Audios": 46},
        "int32": {"Seed": 2, "Tokens": 4, "TopK": 5, "Repeat": 6, "Mirostat": 19, "Logprobs": 50, "TopLogprobs": 51},
        "int32[]": {"EmbeddingTokens": 35},
        "float": {"Temperature": 9, "TopP": 32, "MinP": 53, "TypicalP": 16, "TailFreeSamplingZ": 15}
        | {"Penalty": 10, "FrequencyPenalty": 17, "PresencePenalty": 18},
        "bool": {"IgnoreEOS": 14, "UseTokenizerTemplate": 43},
        "Turn[]": {"Messages": 44},
        "Pair[]": {"Metadata": 52},
    },
    "ToolCallDelta": {"int32": {"index": 1}, "string": {"id": 2, "name": 3, "arguments": 4}},
    "ChatDelta": {"string": {"content": 1, "reasoning_content": 2}, "ToolCallDelta[]": {"tool_calls": 3}},
    "Reply": {
        "bytes": {"message": 1, "logprobs": 7},
        "int32": {"tokens": 2, "prompt_tokens": 3},
        "double": {"timing_prompt_processing": 4, "timing_token_generation": 5},  # in milliseconds
        "ChatDelta[]": {"chat_deltas": 8},
    },
    "EmbeddingResult": {
        "float[]": {"embeddings": 1},
        "int32": {"tokens": 2, "dim": 3, "prompt_tokens": 4, "layout": 5},  # `tokens` counts the vectors
    },
    "RerankRequest": {"string": {"query": 1, "ModelIdentity": 4}, "string[]": {"documents": 2}, "int32": {"top_n": 3}},
    "Usage": {"int32": {"total_tokens": 1, "prompt_tokens": 2}},
    "DocumentResult": {"int32": {"index": 1}, "string": {"text": 2}, "float": {"relevance_score": 3}},
    "RerankResult": {"Usage": {"usage": 1}, "DocumentResult[]": {"results": 2}},
    "TokenizationResponse": {"int32": {"length": 1}, "int32[]": {"tokens": 2}},
    "MetricsResponse": {
        "float": {"tokens_per_second": 3},
        "int32": {"tokens_generated": 4, "prompt_tokens_processed": 5},
    },
    "Memory": {"uint64": {"total": 1}, "Count[]": {"breakdown": 2}},
    "StatusResponse": {"int32": {"state": 1}, "Memory": {"memory": 2}},
    "QuantizationRequest": {
        "string": {"model": 1, "quantization_type": 2, "output_dir": 3, "job_id": 4},
        "Pair[]": {"extra_options": 5},
    },
    "QuantizationJobResult": {"string": {"job_id": 1, "message": 3}, "bool": {"success": 2}},
    "JobReference": {"string": {"job_id": 1}},
    "QuantizationProgressUpdate": {
        "string": {"job_id": 1, "status": 3, "message": 4, "output_file": 5},
        "float": {"progress_percent": 2},
        "Measure[]": {"extra_metrics": 6},
    },
}

UNINITIALIZED, BUSY, READY = range(3)  # StatusResponse.state
POOLED = 1  # EmbeddingResult.layout


def _classes() -> dict[str, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="localai", syntax="proto3")
    for name, by_type in _FIELDS.items():
        message = file.message_type.add(name=name)
        for written, numbers in by_type.items():
            kind = written.removesuffix("[]")
            label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
            typed = {"type": "TYPE_MESSAGE", "type_name": kind} if kind in _FIELDS else {"type": f"TYPE_{kind.upper()}"}
            for field_name, number in numbers.items():
                message.field.add(name=field_name, number=number, label=label, **typed)
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


messages = SimpleNamespace(**_classes())


def mapping_of(pairs: Message) -> dict[str, str]:
    return {pair.key: pair.value for pair in pairs}
