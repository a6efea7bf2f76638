{{- include "kvferry.checkTransport" . }}
{{- $ports := include "kvferry.ports" . | fromYaml }}
{{- range $role, $own := include "kvferry.engineRoles" . | fromJson }}
{{- $this := dict "root" $ "role" $role "own" $own "node" "" }}
{{- include "kvferry.checkEngine" $this }}
{{- with $.Values.rdmaResources }}
{{- $capabilities := dig "securityContext" "capabilities" "add" list $own | concat (list "IPC_LOCK") | uniq }}
{{- $_ := mergeOverwrite $own (dict "resources" (dict "limits" (deepCopy .)) "securityContext" (dict "capabilities" (dict "add" $capabilities))) }}
{{- end }}
{{- $spansNodes := gt (int $own.nodes) 1 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  # The router runs its own health checks, which are much faster than DNS caches. It must know of
  # a new pod before the pod is ready, because a rolling update then stops an old one.
  publishNotReadyAddresses: true
  selector:
    {{- include "kvferry.selector" $this | nindent 4 }}
    {{- if $spansNodes }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
  ports:
    - {name: http, port: {{ $ports.http }}, targetPort: http}
---
{{- if $spansNodes }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "kvferry.metadata" (dict "root" $ "role" $role "name" (include "kvferry.groupName" $this)) | nindent 2 }}
spec:
  {{- include "kvferry.replicas" $this | nindent 2 }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $own.rollingUpdate }}
  # The leader is not ready until its workers have joined it.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ int $own.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    {{- range list "leader" "worker" }}
    {{ . }}Template:
      {{- include "kvferry.enginePod" (set $this "node" .) | nindent 6 }}
    {{- end }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  minReadySeconds: 10
  # Ten more minutes, to schedule the pod and pull the image.
  progressDeadlineSeconds: {{ add $own.startupSeconds 600 }}
  {{- include "kvferry.deployment" $this | nindent 2 }}
  template:
    {{- include "kvferry.enginePod" $this | nindent 4 }}
{{- end }}
{{- end }}
