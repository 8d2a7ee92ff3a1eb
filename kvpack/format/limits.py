"""What a pack may hold. A writer keeps to these too, so that nothing is stored that would not open."""

MAX_TABLE_BYTES = 16_000_000  # The safetensors table, with the header in it.
MAX_PARTS = 10_000
MAX_FIELDS_BYTES = 1_000_000
MAX_DEPTH = 64  # How deeply the user's own JSON values may be nested.
MAX_HEADING_LEVEL = 100

# Arguments of apply_chat_template itself. They would not reach the template, and one of them replaces it.
RESERVED_TEMPLATE_ARGS = frozenset(
    {
        *("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message", "chat_template"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    }
)


def is_too_deep(value: object, depth: int = MAX_DEPTH) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or is_too_deep(child, depth - 1) for child in children)
