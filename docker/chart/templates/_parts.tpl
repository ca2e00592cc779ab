{{- define "mega.image" -}}
{{ required "set `image` to mega's image in your registry" .Values.image | quote }}
{{- end }}

{{/* The labels that select a workload's pods. It takes the root and the workload's name. */}}
{{- define "mega.labels" -}}
app.kubernetes.io/name: mega-{{ index . 1 }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
{{- end }}

{{/* What the specifications of all pods have. */}}
{{- define "mega.pod" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "mega.volumes" -}}
- name: cache
  hostPath:
    path: {{ required "set `cache.hostPath` to a folder on the nodes' local disk" .Values.cache.hostPath | quote }}
    type: DirectoryOrCreate
{{- with .Values.registrySecret }}
- name: login
  secret:
    secretName: {{ quote . }}
    items: [{ key: .dockerconfigjson, path: config.json }]
{{- end }}
{{- end }}

{{/*
The kubelet makes a hostPath for root alone to write, and fsGroup does not apply to it. These commands share it with the
group 65532, and the container that runs them is root with no other power.
*/}}
{{- define "mega.shareCache" -}}
chgrp 65532 /cache; chmod {{ ternary "2775" "2770" .Values.cache.public }} /cache
{{- end }}

{{- define "mega.prepare" -}}
image: {{ quote .Values.busyboxImage }}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
resources:
  requests: { cpu: 10m, memory: 16Mi }
  limits: { memory: 64Mi }
{{- end }}

{{- define "mega.ownVariables" -}}
{{- range $name, $value := .Values.env }}
- { name: {{ quote $name }}, value: {{ quote $value }} }
{{- end }}
{{- end }}

{{/* A container of mega's that uses the node's cache. It ends in its volumeMounts, to which more can be added. */}}
{{- define "mega.container" -}}
image: {{ include "mega.image" . }}
env:
  - { name: MEGA_CACHE_DIR, value: /cache }
  - { name: MEGA_CACHE_LIMIT, value: {{ quote .Values.cache.limit }} }
  - { name: MEGA_CACHE_PUBLIC, value: {{ quote .Values.cache.public }} }
  {{- if .Values.registrySecret }}
  - { name: DOCKER_CONFIG, value: /login }
  {{- end }}
  {{- include "mega.ownVariables" . | nindent 2 }}
envFrom:
  - secretRef: { name: {{ quote .Values.storeSecret }}, optional: true }
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
resources: {{ toJson .Values.resources }}
volumeMounts:
  - { name: cache, mountPath: /cache }
  {{- if .Values.registrySecret }}
  - { name: login, mountPath: /login, readOnly: true }
  {{- end }}
{{- end }}
