{{- $monitoring := .Values.monitoring | default dict }}
{{- if ($monitoring.alerts).enabled }}
{{- if not $monitoring.podMonitors }}
{{- fail "monitoring.alerts: they need monitoring.podMonitors" }}
{{- end }}
{{- $job := include "kvferry.job" (dict "root" . "role" "router") | toJson | print "job=" }}
{{- $engineJobs := include "kvferry.job" (dict "root" . "role" "(prefill|decode)") | toJson | print "job=~" }}
{{- $critical := dict "severity" "critical" "namespace" .Release.Namespace "release" .Release.Name }}
{{- $warning := merge (dict "severity" "warning") $critical }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvferry.metadata" (dict "root" . "role" "alerts" "labels" $monitoring.labels) | nindent 2 }}
spec:
  groups:
    - name: kvferry
      rules:
        - alert: KVFerryNoRouter
          expr: absent(up{ {{- $job -}} } == 1)
          for: 5m
          labels: {{ toJson $critical }}
          annotations:
            summary: Prometheus can scrape no router.
        {{- range $role, $own := include "kvferry.engineRoles" . | fromJson }}
        {{- if or ($own.autoscaling).enabled (dig "replicas" 1 $own) }}
        - alert: KVFerryNoReadyEngine
          expr: >-
            max(up{ {{- $job -}} } == 1)
            unless max(kvferry_router_engines{ {{- $job }},role="{{ $role }}",state="ready"})
          for: 5m
          labels: {{ merge (dict "role" $role) $critical | toJson }}
          annotations:
            summary: No {{ $role }} engine is ready.
        {{- end }}
        {{- end }}
        - alert: KVFerryEngineDown
          expr: max by (role) (kvferry_router_engines{ {{- $job }},state="down"}) > 0
          for: 15m
          labels: {{ toJson $warning }}
          annotations:
            summary: An engine is down. `kvferry status` says which, and why.
        - alert: KVFerryRequestsFailing
          expr: >-
            sum(rate(kvferry_router_errors_total{ {{- $job -}} }[5m]))
            / sum(rate(kvferry_router_requests_total{ {{- $job -}} }[5m])) > 0.01
          for: 10m
          labels: {{ toJson $critical }}
          annotations:
            summary: Over 1% of requests fail or are shed.
        - alert: KVFerryHandoffsFailing
          # Each router reports the whole fleet's transfers, so they are not added up.
          expr: >-
            max(sum by (instance) (rate(kvferry_router_handoffs_total{ {{- $job }},outcome="failed"}[5m]))
            / sum by (instance) (rate(kvferry_router_handoffs_total{ {{- $job }},outcome!="skipped"}[5m]))) > 0.01
          for: 10m
          labels: {{ toJson $warning }}
          annotations:
            summary: Over 1% of KV transfers fail, so prompts are computed twice. Run `kvferry doctor --url`.
        - alert: KVFerryRequestsQueueing
          expr: sum by (role) (kvferry_router_queue_depth{ {{- $job -}} }) > 0
          for: 15m
          labels: {{ toJson $warning }}
          annotations:
            summary: Requests keep waiting for this role. It needs more engines.
        - alert: KVFerryBlocksQuarantined
          expr: sum by (pod) (kvferry_quarantined_blocks{ {{- $engineJobs -}} }) > 0
          for: 10m
          labels: {{ toJson $warning }}
          annotations:
            summary: A failed KV transfer keeps blocks out of use. Restart the pod to free them.
        {{- range $name := list "ttft" "itl" }}
        {{- with get $monitoring.alerts (print $name "Seconds") }}
        - alert: KVFerryHigh{{ upper $name }}
          expr: >-
            histogram_quantile(0.95, sum by (le) (rate(kvferry_router_{{ $name }}_seconds_bucket{ {{- $job -}} }[5m])))
            > {{ toJson . }}
          for: 10m
          labels: {{ toJson $warning }}
          annotations:
            summary: The 95th percentile of the {{ upper $name }} is above {{ toJson . }} s.
        {{- end }}
        {{- end }}
{{- end }}
