# Two relays on one slot: one is active and the other stands by. Set the image and the slot, and create the
# Secret outbox-cdc with the keys database-url and amqp-url. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-cdc
  labels:
    app.kubernetes.io/name: outbox-cdc
spec:
  replicas: 2
  strategy:
    # A new pod is ready as a standby, so a rollout never waits for it to own the slot.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # A standby is ready at once. This gives a misconfigured pod the time to exit and stop the rollout.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: outbox-cdc
  template:
    metadata:
      labels:
        app.kubernetes.io/name: outbox-cdc
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # A Service named outbox-cdc would otherwise add variables that start with OUTBOX_CDC_.
      enableServiceLinks: false
      # Longer than --shutdown-timeout, so that the drain is not cut short.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: outbox-cdc
      containers:
        - name: relay
          image: outbox-cdc:0.2.0
          env:
            - name: OUTBOX_CDC_SLOT
              value: orders_outbox
            - name: OUTBOX_CDC_DATABASE_URL_FILE
              value: /etc/outbox-cdc/database-url
            - name: OUTBOX_CDC_AMQP_URL_FILE
              value: /etc/outbox-cdc/amqp-url
            - name: OUTBOX_CDC_LISTEN
              value: 0.0.0.0:9464
            - name: OUTBOX_CDC_LOG_FORMAT
              value: json
          ports:
            - name: metrics
              containerPort: 9464
          # Stays up through a database or broker outage, which a restart would not cure.
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: "1"
              # Keep it well above four times the largest row.
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # No subPath: Kubernetes would stop updating the files when the Secret changes.
            - name: urls
              mountPath: /etc/outbox-cdc
              readOnly: true
          terminationMessagePolicy: FallbackToLogsOnError
      volumes:
        - name: urls
          secret:
            secretName: outbox-cdc
            defaultMode: 0440
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outbox-cdc
  labels:
    app.kubernetes.io/name: outbox-cdc
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: outbox-cdc
---
# For Prometheus to find both pods.
apiVersion: v1
kind: Service
metadata:
  name: outbox-cdc
  labels:
    app.kubernetes.io/name: outbox-cdc
spec:
  clusterIP: None
  # The active relay is not ready during an outage, which is when its metrics matter most.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: outbox-cdc
  ports:
    - name: metrics
      port: 9464
      targetPort: metrics
