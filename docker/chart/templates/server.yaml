{{- if .Values.server.model }}
# The server's image needs no mega and no credentials, and reads the cache's own files: nothing is copied.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
spec:
  replicas: {{ .Values.server.replicas }}
  progressDeadlineSeconds: 7200 # a cold node fetches the whole model first
  selector:
    matchLabels:
      {{- include "mega.labels" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mega.labels" (list . "server") | nindent 8 }}
    spec:
      {{- include "mega.pod" . | nindent 6 }}
      securityContext:
        supplementalGroups: [65532] # the cache's group, so that the server can read it as any user
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # It also lends four programs to mega's image, which has no shell.
        - name: prepare
          command:
            - sh
            - -ec
            - |
              {{ include "mega.shareCache" . }}
              rm -f /pod/model /pod/version
              cp /bin/sh /bin/ln /bin/sleep /bin/test /pod/
          {{- include "mega.prepare" . | nindent 10 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: pod, mountPath: /pod }
        # Prefetches the model and links /pod/model to its folder. It then sleeps for the pod's life, which holds that
        # version against eviction: a server that restarts still finds it, and no pin is left behind.
        - name: prefetch
          restartPolicy: Always
          command:
            - /pod/sh
            - -ec
            # If only this container restarts, it must stay at the version that the server is reading.
            - |
              revision=$1; shift
              if [ -s /pod/version ]; then read -r revision < /pod/version; fi
              exec mega run ${revision:+"--revision=$revision"} "$@"
            - sh
          args:
            - {{ quote .Values.server.revision }}
            - {{ quote .Values.server.model }}
            {{- range .Values.server.args }}
            - {{ quote . }}
            {{- end }}
            - --
            - /pod/sh
            - -ec
            - |
              trap 'exit 0' TERM
              [ -s /pod/version ] || echo "$MEGA_VERSION" > /pod/version
              /pod/ln -sfn {} /pod/model
              /pod/sleep infinity & wait
          # The server starts when this passes. After an hour the container is restarted, and goes on from what it has.
          startupProbe:
            exec:
              command: [/pod/test, -d, /pod/model]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          {{- include "mega.container" . | nindent 10 }}
            - { name: pod, mountPath: /pod }
      containers:
        - name: server
          image: {{ quote .Values.server.image }}
          command: {{ toJson .Values.server.command }}
          ports:
            - { name: http, containerPort: {{ .Values.server.port }} }
          readinessProbe:
            httpGet: { path: {{ quote .Values.server.healthPath }}, port: http }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources: {{ toJson .Values.server.resources }}
          volumeMounts:
            - { name: cache, mountPath: /cache, readOnly: true } # the link leads here, so the path must be the same
            - { name: pod, mountPath: /pod, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        {{- include "mega.volumes" . | nindent 8 }}
        - name: pod
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory }
{{- end }}
