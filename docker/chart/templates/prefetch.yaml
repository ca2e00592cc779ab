{{- if not (or .Values.prefetch.models .Values.server.model .Values.kserve.prefixes) }}
{{- fail "there is nothing to install: set `prefetch.models`, `server.model` or `kserve.prefixes`" }}
{{- end }}
{{- if .Values.prefetch.models }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-models
data:
  # A change takes effect with no restart, once the kubelet has passed it on.
  models.txt: {{ printf "%s\n" (join "\n" .Values.prefetch.models) | toJson }}
---
# A pod is ready when its node has all the models.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-prefetch
spec:
  selector:
    matchLabels:
      {{- include "mega.labels" (list . "prefetch") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mega.labels" (list . "prefetch") | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        prometheus.io/path: /metrics
    spec:
      {{- include "mega.pod" . | nindent 6 }}
      securityContext:
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: prepare
          command: [sh, -ec, {{ include "mega.shareCache" . | quote }}]
          {{- include "mega.prepare" . | nindent 10 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
      containers:
        - name: mega
          args:
            - prefetch
            - --watch
            - --list=/etc/mega/models.txt
            - --pin
            - --unpin-others
            - {{ printf "--listen=%s:9464" .Values.prefetch.listenHost | quote }}
            {{- range .Values.prefetch.args }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: metrics, containerPort: 9464 }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /live, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
          {{- include "mega.container" . | nindent 10 }}
            - { name: models, mountPath: /etc/mega, readOnly: true } # with a subPath it would never be updated
      volumes:
        {{- include "mega.volumes" . | nindent 8 }}
        - name: models
          configMap: { name: {{ .Release.Name }}-models }
{{- end }}
