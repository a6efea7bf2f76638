apiVersion: v2
name: kvferry
description: Disaggregated LLM serving with vLLM or SGLang prefill and decode engines behind kvferry's router
type: application
version: 0.1.0
appVersion: 0.1.0
# The router's preStop hook is a `sleep` action.
kubeVersion: ">=1.30.0-0"
