{{/* Refuses values with which the pods would start, but fail to hand off. */}}

{{- define "kvferry.checkTransport" -}}
{{- $named := splitList "," (nospace .Values.transport) }}
{{- if not (without $named "ipc" "shm") }}
{{- fail "transport: pods do not share /dev/shm or GPUs, so use auto or tcp" }}
{{- end }}
{{- $others := without $named "auto" "ipc" "shm" "tcp" }}
{{- if and $others (not .Values.trustedNetwork) }}
{{- fail (printf "transport: %s needs trustedNetwork, as all but auto and tcp do" (first $others)) }}
{{- end }}
{{- if and .Values.rdmaResources (not .Values.trustedNetwork) }}
{{- fail "rdmaResources: the transports that use RDMA need trustedNetwork" }}
{{- end }}
{{- if and .Values.hostNetwork (not .Values.trustedNetwork) }}
{{- fail "hostNetwork: no network policy protects the engines' ports then, so it needs trustedNetwork" }}
{{- end }}
{{- end }}

{{- define "kvferry.checkLabels" -}}
{{- range $key, $_ := .labels }}
{{- if regexMatch `^(app\.kubernetes\.io/(name|instance|component)$|leaderworkerset\.sigs\.k8s\.io/)` $key }}
{{- fail (printf "%s: the chart decides %s; its selectors depend on it" $.where $key) }}
{{- end }}
{{- end }}
{{- end }}

{{/* `owned` maps each flag that the chart decides to what the user can do instead. */}}
{{- define "kvferry.checkArgs" -}}
{{- range .args }}
{{- $flag := regexFind "^[^=.]*" (toString .) | replace "_" "-" }}
{{- with get $.owned $flag }}
{{- fail (printf "%s.args: the chart decides %s; %s" $.role $flag .) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvferry.checkEngine" -}}
{{- $fixed := "the probes, Services and network policy depend on it" }}
{{- $isSglang := eq (toString .root.Values.engineKind) "sglang" }}
{{- $owned := dict "--host" $fixed "--port" $fixed "--ssl-certfile" $fixed "--model" "use `model`" }}
{{- if $isSglang }}
{{- $_ := merge $owned (dict "--model-path" "use `model`" "--disaggregation-mode" "each role gets its own" "--disaggregation-transfer-backend" "use `transport`" "--disaggregation-bootstrap-port" $fixed "--grpc-mode" $fixed) }}
{{- range .own.env }}
{{- if eq (toString .name) "KVFERRY_SGLANG" }}
{{- fail (printf "%s.env: the chart sets KVFERRY_SGLANG; use `settings`" $.role) }}
{{- end }}
{{- end }}
{{- else }}
{{- $_ := merge $owned (dict "--shutdown-timeout" "use `drainSeconds`" "--kv-transfer-config" "use `settings`") }}
{{- end }}
{{- if gt (int .own.nodes) 1 }}
{{- range list "--nnodes" "-n" "--node-rank" "-r" "--master-addr" "--headless" "--dist-init-addr" "--nccl-init-addr" }}
{{- $_ := set $owned . "use `nodes`" }}
{{- end }}
{{- range list "--api-server-count" "-asc" "--data-parallel-hybrid-lb" "-dph" "--data-parallel-external-lb" "-dpe" "--data-parallel-multi-port-external-lb" "-dpm" "--data-parallel-rank" "-dpn" "--data-parallel-start-rank" "-dpr" }}
{{- $_ := set $owned . "with `nodes`, all pods get the same flags and only the first serves HTTP" }}
{{- end }}
{{- end }}
{{- if eq .role "capture" }}
{{- if $isSglang }}
{{- fail "capture: SGLang engines cannot capture hidden states" }}
{{- else if not .own.layers }}
{{- fail "capture: set `layers` to those whose hidden states you want" }}
{{- end }}
{{- range list "--speculative-config" "-sc" "--spec-method" "--spec-model" "--spec-tokens" }}
{{- $_ := set $owned . "use `layers`" }}
{{- end }}
{{- else if hasKey .own "layers" }}
{{- fail (printf "%s.layers: only `capture` has layers" .role) }}
{{- end }}
{{- $limit := (include "kvferry.ports" . | fromYaml).ranks }}
{{- if gt (mul .own.nodes (include "kvferry.gpus" .own)) (int $limit) }}
{{- fail (printf "%s.nodes: the chart has ports for %v ranks in an engine" .role $limit) }}
{{- end }}
{{- include "kvferry.checkArgs" (dict "role" .role "args" .own.args "owned" $owned) }}
{{- range $key, $_ := pick .own.settings "host" "port" "status_port" "probe_port" "probe_http_port" "advertised_host" "advertised_port" }}
{{- fail (printf "%s.settings: the chart decides %s; %s" $.role $key $fixed) }}
{{- end }}
{{- range $key, $_ := pick .own.settings "transport" "trusted_network" }}
{{- fail (printf "%s.settings: the chart sets %s; use `transport` and `trustedNetwork`" $.role $key) }}
{{- end }}
{{- end }}
