"""An HTTP server for a folder of packs, which speaks OpenAI's chat completions protocol."""
