# A training Job with loaderd as a native sidecar (Kubernetes 1.29 or later). Set both images and the claim's name.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # A Service named loaderd would otherwise set LOADERD_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: loaderd
          image: loaderd:0.1.0
          restartPolicy: Always
          env:
            - name: LOADERD_LOG_FORMAT
              value: json
            # For a bucket, drop the data volume and give this container alone the credentials:
            # - name: LOADERD_ROOT
            #   value: s3://bucket/data
          # envFrom:
          #   - secretRef: {name: bucket-keys}
          # Only this probe holds the trainer back.
          startupProbe:
            exec:
              command: [loaderd, status, --json]
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec:
              command: [loaderd, status, --json]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            # Rings and the page cache are charged here. Half of this is the rings' budget.
            limits:
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: sockets
              mountPath: /run/loaderd
            - name: cache
              mountPath: /var/cache/loaderd
            - name: data
              mountPath: /data
              readOnly: true
      containers:
        - name: trainer
          image: my-trainer:1
          env:
            - name: LOADERD_ADDRESS
              value: /run/loaderd
            # The kubelet can take this long to restart a sidecar that has failed before.
            - name: LOADERD_WAIT
              value: "330"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: sockets
              mountPath: /run/loaderd
      volumes:
        - name: sockets
          emptyDir: {}
        - name: cache
          emptyDir: {}
        - name: data
          persistentVolumeClaim:
            claimName: training-data
            readOnly: true
