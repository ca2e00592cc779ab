{{- if .Values.kserve.prefixes }}
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: {{ .Release.Name }}
spec:
  supportedUriFormats:
    {{- range .Values.kserve.prefixes }}
    - prefix: {{ quote . }}
    {{- end }}
  container:
    name: storage-initializer # KServe knows it by this name
    image: {{ include "mega.image" . }}
    # KServe adds the URI and the folder. A push streams the files there, so the pod does not hold them twice.
    command: [mega, push]
    env:
      - { name: MEGA_CACHE_LIMIT, value: "0" }
      {{- include "mega.ownVariables" . | nindent 6 }}
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: { drop: [ALL] }
    resources: {{ toJson .Values.resources }}
{{- end }}
