"""`baichuan-hf serve`: OpenAI's API and a chat page, on the scheduler."""
