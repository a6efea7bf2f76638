{{/* An engine's pod. `node` is "leader" or "worker" in an engine that spans nodes, and else empty. */}}

{{/* kvferry's settings in an engine, as JSON. */}}
{{- define "kvferry.settings" -}}
{{- $ports := include "kvferry.ports" . | fromYaml }}
{{- $values := .root.Values }}
{{- $settings := dict "transport" $values.transport "trusted_network" $values.trustedNetwork "port" $ports.sender "status_port" $ports.status "probe_port" $ports.probe }}
{{- merge $settings .own.settings | toJson }}
{{- end }}

{{- define "kvferry.model" -}}
{{ required "set model to a Hugging Face model or a folder" .root.Values.model }}
{{- end }}

{{/* The command and the chart's variables. LeaderWorkerSet adds those that begin with LWS_. */}}
{{- define "kvferry.vllm" -}}
{{- $ports := include "kvferry.ports" . | fromYaml }}
{{- $settings := set (include "kvferry.settings" . | fromJson) "probe_http_port" $ports.http }}
{{- $connector := dict "kv_connector" "KVFerryConnector" "kv_role" "kv_both" "kv_connector_extra_config" $settings -}}
command: [vllm, serve]
args:
  - {{ include "kvferry.model" . | toJson }}
  - --host=$(VLLM_HOST_IP)
  - --port={{ $ports.http }}
  - --shutdown-timeout={{ int .own.drainSeconds }}
  - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
  - --kv-transfer-config
  - {{ toJson $connector | toJson }}
  {{- if eq .role "capture" }}
  {{- $draft := dict "hf_config" (dict "eagle_aux_hidden_state_layer_ids" .own.layers) }}
  - --speculative-config
  - {{ dict "method" "extract_hidden_states" "num_speculative_tokens" 1 "draft_model_config" $draft | toJson | toJson }}
  {{- else if .own.forcedTokens }}
  - --logits-processors=kvferry.engines.vllm.forcing:ForcedTokens
  {{- end }}
  {{- if .node }}
  - --nnodes={{ int .own.nodes }}
  - --node-rank=$(LWS_WORKER_INDEX)
  - --master-addr=$(LWS_LEADER_ADDRESS)
  - --master-port={{ $ports.rendezvous }}
  {{- end }}
  {{- if eq .node "worker" }}
  - --headless
  {{- end }}
  {{- include "kvferry.args" .own.args | indent 2 }}
env:
  - name: VLLM_HOST_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
{{- end }}

{{- define "kvferry.sglang" -}}
{{- $ports := include "kvferry.ports" . | fromYaml -}}
command: [sglang, serve]
args:
  - --model-path
  - {{ include "kvferry.model" . | toJson }}
  - --uvicorn-access-log-exclude-prefixes
  {{- range list "/health" "/ready" "/metrics" "/v1/models" }}
  - {{ . }}
  {{- end }}
  - --host=$(SGLANG_HOST_IP)
  - --port={{ $ports.http }}
  - --enable-metrics
  - --disaggregation-transfer-backend=kvferry
  - --disaggregation-mode={{ .role }}
  - --disaggregation-bootstrap-port={{ $ports.bootstrap }}
  {{- if .node }}
  - --nnodes={{ int .own.nodes }}
  - --node-rank=$(LWS_WORKER_INDEX)
  - --dist-init-addr=$(LWS_LEADER_ADDRESS):{{ $ports.rendezvous }}
  {{- end }}
  {{- include "kvferry.args" .own.args | indent 2 }}
env:
  - name: SGLANG_HOST_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  - {name: KVFERRY_SGLANG, value: {{ include "kvferry.settings" . | toJson }}}
  - {name: SGLANG_CACHE_DIR, value: /cache/sglang}
{{- end }}

{{- define "kvferry.enginePod" -}}
{{- $own := .own }}
{{- $ports := include "kvferry.ports" . | fromYaml }}
{{- $kind := .root.Values.engineKind | default "vllm" }}
{{- /* SGLang's workers serve the metrics of their own ranks. */}}
{{- $headless := and (eq .node "worker") (eq $kind "vllm") }}
{{- include "kvferry.pod" (dict "root" .root "role" .role "own" $own "headless" $headless) }}
  {{- if .root.Values.hostNetwork }}
  # Its ports become the node's, so the scheduler gives each pod a node of its own.
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  terminationGracePeriodSeconds: {{ add $own.drainSeconds 15 }}
  containers:
    - name: engine
      {{- include "kvferry.image" .root | nindent 6 }}
      {{- include (print "kvferry." $kind) . | nindent 6 }}
        {{- include "kvferry.secretVariable" .root | nindent 8 }}
        - {name: XDG_CACHE_HOME, value: /cache}
        {{- range $own.env }}
        - {{ toJson . }}
        {{- end }}
      {{- with $own.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      ports:
        {{- if not $headless }}
        - {name: http, containerPort: {{ $ports.http }}}
        {{- end }}
        - {name: sender, containerPort: {{ $ports.sender }}}
        - {name: status, containerPort: {{ $ports.status }}}
        - {name: probe, containerPort: {{ $ports.probe }}}
      {{- if eq .node "worker" }}
      lifecycle:
        # The leader drains on this pod's GPUs too, so SIGTERM waits until its server has stopped.
        preStop:
          exec:
            command:
              - python3
              - -c
              - |
                import contextlib, os, socket, time
                with contextlib.suppress(OSError):
                    while True:
                        leader = os.environ["LWS_LEADER_ADDRESS"], {{ $ports.http }}
                        socket.create_connection(leader, 10).close()
                        time.sleep(1)
      {{- else }}
      startupProbe:
        {{- /* SGLang's /health generates a token. */}}
        httpGet: {path: {{ eq $kind "sglang" | ternary "/ready" "/health" }}, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div $own.startupSeconds 5 }}
      # The probe port sees a stuck step and a full quarantine, and on vLLM checks /health too.
      # An unready engine holds up a rollout, and counts against the disruption budget.
      readinessProbe:
        httpGet: {path: /, port: probe}
        periodSeconds: 5
        timeoutSeconds: 5
      # Lenient, since a restart takes minutes and the router fails over long before.
      livenessProbe:
        httpGet: {path: /, port: probe}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      {{- end }}
      resources: {{ toJson $own.resources }}
      securityContext: {{ toJson $own.securityContext }}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: cache, mountPath: /cache}
        {{- range $own.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ toJson $own.sharedMemory }}}
    - name: cache
      {{- if $own.cacheClaim }}
      persistentVolumeClaim: {claimName: {{ toJson $own.cacheClaim }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- range $own.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
