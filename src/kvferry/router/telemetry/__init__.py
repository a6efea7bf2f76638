"""What an operator sees: metrics, traces, the request log, /status and the status page."""
