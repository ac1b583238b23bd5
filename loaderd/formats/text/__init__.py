"""UTF-8 text: `plain` text, `jsonl` and a `json_document`.

`lines` finds where lines lie, without decoding them, and `json_values` parses JSON and follows keys into it.
"""
