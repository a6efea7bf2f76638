{{- $own := .Values.router }}
{{- $this := dict "root" . "role" "router" "own" $own }}
{{- $port := (include "kvferry.ports" . | fromYaml).http }}
{{- $owned := dict "--host" "use `host`" "--port" "use `service.port`" "--drain-timeout" "use `drainSeconds`" "--workers" "use `workers`" "--api-key" "use `apiKeySecret`" "--tls-cert" "its probes speak plain HTTP, so end TLS at an Ingress" }}
{{- include "kvferry.checkArgs" (dict "role" "router" "args" $own.args "owned" $owned) }}
{{- $engines := include "kvferry.engineRoles" . | fromJson }}
{{- $leaveSeconds := 10 }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ toJson $own.service.type }}
  selector:
    {{- include "kvferry.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ $own.service.port }}, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  # The router is ready only once an engine is.
  progressDeadlineSeconds: {{ add .Values.engine.startupSeconds 600 }}
  {{- include "kvferry.deployment" $this | nindent 2 }}
  template:
    {{- include "kvferry.pod" $this | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $leaveSeconds $own.drainSeconds 5 }}
      containers:
        - name: router
          {{- include "kvferry.image" . | nindent 10 }}
          command: [kvferry, router]
          args:
            {{- /* With the final dot, no search domain can answer for a Service without pods. */}}
            {{- range list "prefill" "decode" "capture" }}
            {{- if hasKey $engines . }}
            - --{{ . }}=dns+http://{{ include "kvferry.name" $ }}-{{ . }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}.:{{ $port }}
            {{- end }}
            {{- end }}
            - {{ print "--host=" $own.host | toJson }}
            - --port={{ $port }}
            - --drain-timeout={{ int $own.drainSeconds }}
            {{- if gt (int $own.workers) 1 }}
            - --workers={{ int $own.workers }}
            {{- end }}
            {{- include "kvferry.args" $own.args | indent 12 }}
          env:
            {{- include "kvferry.secretVariable" . | nindent 12 }}
            {{- with $own.apiKeySecret }}
            - name: KVFERRY_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ toJson . }}, key: api-key}
            {{- end }}
            {{- $hidesGpus := true }}
            {{- range $own.env }}
            {{- $hidesGpus = and $hidesGpus (ne (toString .name) "NVIDIA_VISIBLE_DEVICES") }}
            - {{ toJson . }}
            {{- end }}
            {{- if $hidesGpus }}
            # CUDA images say `all`, for which NVIDIA's runtime gives a pod every GPU of its node.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- end }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Not /health, which fails while no engine is ready. A restart would not help then.
          livenessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # After SIGTERM it refuses new requests, so the Service must have stopped sending any.
            preStop:
              sleep: {seconds: {{ $leaveSeconds }}}
          resources: {{ toJson $own.resources }}
          securityContext: {{ toJson $own.securityContext }}
