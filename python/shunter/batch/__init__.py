"""`shunter run-batch`: answers a file of requests in OpenAI's batch format, with no server."""
