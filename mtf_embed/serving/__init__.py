"""An HTTP server with the completions API of OpenAI. It needs the `serve` extra."""
