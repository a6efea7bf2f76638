{{- define "kvferry.peers" -}}
{{- range .roles }}
- podSelector:
    matchLabels:
      {{- include "kvferry.selector" (dict "root" $.root "role" .) | nindent 6 }}
{{- end }}
{{- end }}

{{/* Each by itself: a network plugin may ignore `endPort`, and would open only the first rank's. */}}
{{- define "kvferry.rankPorts" -}}
{{- range until (int .count) }}
- {port: {{ add $.first . }}}
{{- end }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $ports := include "kvferry.ports" . | fromYaml }}
{{- range $role, $own := include "kvferry.roles" . | fromJson }}
{{- /* Policies have no defined effect on the host's network. */}}
{{- if or (eq $role "router") (not $.Values.hostNetwork) }}
{{- $this := dict "root" $ "role" $role }}
{{- $callers := $policy.monitors | default list }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvferry.selector" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $role "router" }}
    {{- $callers = concat $callers ($policy.clients | default list) }}
    {{- else }}
    {{- $gpus := include "kvferry.gpus" $own | int }}
    {{- $ranks := max ($policy.ranksPerPod | default (ternary 16 $ports.ranks (gt $gpus 0))) $gpus | mul $own.nodes | min $ports.ranks }}
    {{- $senders := include "kvferry.rankPorts" (dict "first" $ports.sender "count" $ranks) | indent 8 }}
    {{- $statuses := include "kvferry.rankPorts" (dict "first" $ports.status "count" $ranks) | indent 8 }}
    # The router also connects to the senders, to cancel offers.
    - from:
        {{- include "kvferry.peers" (dict "root" $ "roles" (list "router")) | indent 8 }}
      ports:
        - {port: {{ $ports.http }}}
        {{- $senders }}
        {{- $statuses }}
    {{- if ne $role "capture" }}
    # Any engine may ask another's status port for a cached prefix, and pull it from its senders.
    - from:
        {{- include "kvferry.peers" (dict "root" $ "roles" (list "prefill" "decode")) | indent 8 }}
      {{- if not $.Values.trustedNetwork }}
      ports:
        {{- $senders }}
        {{- $statuses }}
      {{- end }}
    {{- else if $policy.clients }}
    # Trainers pull from the senders, which need the secret.
    - from: {{ toJson $policy.clients }}
      ports:
        {{- $senders }}
    {{- end }}
    {{- if and (eq (toString $.Values.engineKind) "sglang") (eq $role "prefill") }}
    # A decode engine calls /generate when it has retracted a request.
    - from:
        {{- include "kvferry.peers" (dict "root" $ "roles" (list "decode")) | indent 8 }}
      ports:
        - {port: {{ $ports.bootstrap }}}
        - {port: {{ $ports.http }}}
    {{- end }}
    {{- if gt (int $own.nodes) 1 }}
    # NCCL, Gloo and the engine's own queues pick free ports.
    - from:
        {{- include "kvferry.peers" (dict "root" $ "roles" (list $role)) | indent 8 }}
    {{- end }}
    {{- end }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with $callers }}
    - from: {{ toJson . }}
      ports:
        - {port: {{ $ports.http }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
