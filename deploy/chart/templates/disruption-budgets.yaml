{{- range $role, $_ := include "kvferry.roles" . | fromJson }}
{{- $this := dict "root" $ "role" $role }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvferry.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvferry.selector" $this | nindent 6 }}
{{- end }}
