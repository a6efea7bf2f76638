{{- /* Each trigger asks for its query's value, divided by its threshold, as the number of replicas.
A router's queue and requests are its own, and are added up. Of the rest, each reports the fleet's. */}}
{{- $prometheus := (.Values.monitoring).prometheus | default dict }}
{{- $job := include "kvferry.job" (dict "root" . "role" "router") | toJson | print "job=" }}
{{- range $role, $own := include "kvferry.roles" . | fromJson }}
{{- $scaling := $own.autoscaling | default dict }}
{{- if $scaling.enabled }}
{{- if not (and ($.Values.monitoring).podMonitors $prometheus.url) }}
{{- fail (printf "%s.autoscaling: it needs monitoring.podMonitors and monitoring.prometheus.url" $role) }}
{{- else if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling: minReplicas is above maxReplicas" $role) }}
{{- else if ne (empty $prometheus.triggerAuthentication) (empty $prometheus.authModes) }}
{{- fail "monitoring.prometheus: give both triggerAuthentication and authModes, or neither" }}
{{- end }}
{{- $this := dict "root" $ "role" $role }}
{{- $name := print (include "kvferry.name" $) "-" $role }}
{{- $labels := printf `%s,role="%s"` $job $role }}
{{- $ready := printf `max(kvferry_router_engines{%s,state="ready"})` $labels }}
{{- $triggers := dict }}
{{- /* Only prefill and decode requests queue. Engines that are still loading count as added. */}}
{{- if and $scaling.queueDepth (ne $role "capture") }}
{{- $queue := printf "sum(avg_over_time(kvferry_router_queue_depth{%s}[2m]))" $labels }}
{{- $query := printf "(%s > bool 0) * ((%s or vector(0)) + %s / %s)" $queue $ready $queue (toJson $scaling.queueDepth) }}
{{- $_ := set $triggers "queue-depth" (list $query 1) }}
{{- end }}
{{- with $scaling.cacheUsage }}
{{- $query := printf "avg(avg_over_time(kvferry_router_cache_usage{%s}[2m])) * %s" $labels $ready }}
{{- $_ := set $triggers "cache-usage" (list $query .) }}
{{- end }}
{{- with $scaling.tokensPerSecond }}
{{- $kind := eq $role "decode" | ternary "output" "prompt" }}
{{- $query := printf "max(sum by (instance) (rate(kvferry_router_%s_tokens_total{%s}[2m])))" $kind $labels }}
{{- $_ := set $triggers "tokens-per-second" (list $query .) }}
{{- end }}
{{- with $scaling.inFlight }}
{{- $query := printf "sum(avg_over_time(kvferry_router_in_flight{%s}[2m]))" $job }}
{{- $_ := set $triggers "in-flight" (list $query .) }}
{{- end }}
{{- if not $triggers }}
{{- fail (printf "%s.autoscaling: it has no target above 0" $role) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int $own.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "kvferry.groupName" $this }}
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ $name }}
    {{- end }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's own name for it may be too long.
      name: {{ $name }}
      {{- with $scaling.behavior }}
      behavior: {{ toJson . }}
      {{- end }}
  triggers:
    {{- range $trigger, $parts := $triggers }}
    - name: {{ $trigger }}
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ toJson $prometheus.url }}
        query: {{ first $parts | quote }}
        threshold: {{ last $parts | toJson | quote }}
        # KEDA would otherwise read missing metrics as an idle fleet, and shrink it.
        ignoreNullValues: "false"
        {{- with $prometheus.authModes }}
        authModes: {{ toJson . }}
        {{- end }}
      {{- with $prometheus.triggerAuthentication }}
      authenticationRef: {name: {{ toJson . }}}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
