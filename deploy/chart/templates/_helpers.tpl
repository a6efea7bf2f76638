{{/* Where a template takes a dict, `root` is the chart's context and `role` is prefill, decode,
capture or router. `own` holds that role's values. */}}

{{/* Short enough that a role's name can follow within a Service name's 63 characters. */}}
{{- define "kvferry.name" -}}
{{- contains "kvferry" .Release.Name | ternary .Release.Name (print .Release.Name "-kvferry") | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{/* An engine's ranks use consecutive ports, starting at `sender` and at `status`. */}}
{{- define "kvferry.ports" -}}
http: 8000
sender: 7100
status: 7200
probe: 7300
rendezvous: 7400
bootstrap: 8998
ranks: 100
{{- end }}

{{/* The values of each role that has engines, as JSON: those of `engine` with the role's own. */}}
{{- define "kvferry.engineRoles" -}}
{{- $roles := dict }}
{{- range $role := list "prefill" "decode" "capture" }}
{{- $given := get $.Values $role | default dict }}
{{- if or (ne $role "capture") $given }}
{{- $own := mergeOverwrite (dict "nodes" 1) (deepCopy $.Values.engine) (deepCopy (omit $given "args" "env" "envFrom")) }}
{{- range $key := list "args" "env" "envFrom" }}
{{- $_ := set $own $key (concat (get $own $key | default list) (get $given $key | default list)) }}
{{- end }}
{{- $_ := set $roles $role $own }}
{{- end }}
{{- end }}
{{- toJson $roles }}
{{- end }}

{{/* The same, with the router. */}}
{{- define "kvferry.roles" -}}
{{- set (include "kvferry.engineRoles" . | fromJson) "router" .Values.router | toJson }}
{{- end }}

{{/* A LeaderWorkerSet makes a Service of its own name, so that must differ from the role's. Its pods
have labels that add an index and a hash to the name, and must fit into 63 characters too. */}}
{{- define "kvferry.groupName" -}}
{{- $name := include "kvferry.name" .root }}
{{- if gt (len $name) 36 }}
{{- $name = print (trunc 28 $name) (sha256sum $name | trunc 8) }}
{{- end }}
{{- print $name "-" .role "-lws" }}
{{- end }}

{{/* Prometheus Operator gives the samples of a role's PodMonitor this `job` label. */}}
{{- define "kvferry.job" -}}
{{ .root.Release.Namespace }}/{{ include "kvferry.name" .root }}-{{ .role }}
{{- end }}

{{/* Of one pod, given its role's values. */}}
{{- define "kvferry.gpus" -}}
{{- $count := 0 }}
{{- range $name, $amount := (.resources).limits }}
{{- if hasSuffix "/gpu" $name }}
{{- $count = add $count $amount }}
{{- end }}
{{- end }}
{{- $count }}
{{- end }}

{{- define "kvferry.release" -}}
app.kubernetes.io/name: kvferry
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvferry.selector" -}}
{{ include "kvferry.release" .root }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{/* It may be given another `name`, and further `labels`. */}}
{{- define "kvferry.metadata" -}}
name: {{ .name | default (print (include "kvferry.name" .root) "-" .role) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "kvferry.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  {{- range $key, $value := .labels }}
  {{ toJson $key }}: {{ toJson $value }}
  {{- end }}
{{- end }}

{{/* The user's arguments. Helm reads numbers as floats, and would print a million as 1e+06. */}}
{{- define "kvferry.args" -}}
{{- range . }}
- {{ kindIs "string" . | ternary . (toJson .) | toJson }}
{{- end }}
{{- end }}

{{/* An autoscaler owns the number. If the chart had one too, each upgrade would put it back. */}}
{{- define "kvferry.replicas" -}}
{{- if not (.own.autoscaling).enabled -}}
replicas: {{ dig "replicas" 1 .own | int }}
{{- end }}
{{- end }}

{{/* A Deployment's spec, without its pod. */}}
{{- define "kvferry.deployment" -}}
{{ include "kvferry.replicas" . }}
strategy:
  rollingUpdate: {{ toJson .own.rollingUpdate }}
selector:
  matchLabels:
    {{- include "kvferry.selector" . | nindent 4 }}
{{- end }}

{{/* A pod's template, up to what differs between an engine and a router. `headless` is true for one
that has no HTTP port. */}}
{{- define "kvferry.pod" -}}
{{- $port := (include "kvferry.ports" . | fromYaml).http -}}
{{- $scrape := dict "prometheus.io/scrape" (not .headless | toString) "prometheus.io/port" (toString $port) -}}
{{- include "kvferry.checkLabels" (dict "where" (print .role ".podLabels") "labels" .own.podLabels) -}}
metadata:
  labels:
    {{- include "kvferry.selector" . | nindent 4 }}
    {{- range $key, $value := .own.podLabels }}
    {{ toJson $key }}: {{ toJson $value }}
    {{- end }}
  annotations: {{ mergeOverwrite $scrape .own.podAnnotations | toJson }}
spec:
  automountServiceAccountToken: false
  # A Service named `vllm` would otherwise set VLLM_PORT, on which vLLM fails.
  enableServiceLinks: false
  {{- with .root.Values.image.pullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- range $key, $value := pick .own "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with $value }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "kvferry.selector" . | nindent 10 }}
{{- end }}

{{- define "kvferry.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | toJson }}
imagePullPolicy: {{ .Values.image.pullPolicy | toJson }}
{{- end }}

{{- define "kvferry.secretVariable" -}}
- name: KVFERRY_SECRET
  valueFrom:
    secretKeyRef:
      name: {{ .Values.existingSecret | default (include "kvferry.name" .) | toJson }}
      key: secret
{{- end }}
