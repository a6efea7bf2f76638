{{- $monitoring := .Values.monitoring | default dict }}
{{- include "kvferry.checkLabels" (dict "where" "monitoring.labels" "labels" $monitoring.labels) }}
{{- if $monitoring.podMonitors }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.monitors) }}
{{- fail "monitoring.podMonitors: the network policy would block Prometheus; list it in networkPolicy.monitors" }}
{{- end }}
{{- range $role, $own := include "kvferry.roles" . | fromJson }}
{{- $this := dict "root" $ "role" $role "labels" $monitoring.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvferry.selector" $this | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ $monitoring.interval | default "15s" | toJson }}
      {{- with $own.apiKeySecret }}
      authorization:
        credentials: {name: {{ toJson . }}, key: api-key}
      {{- end }}
{{- end }}
{{- end }}
