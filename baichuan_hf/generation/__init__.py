"""One engine for `generate()`, `chat`, the server and files of prompts."""
