# Scales the Deployment `orders-worker` on the ready and in-flight messages of the queue `orders` in the app `shop`.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: siding-shop
spec:
  secretTargetRef:
    - { parameter: username, name: siding-shop, key: SIDING_QUEUE_ORDERS_USER }
    - { parameter: password, name: siding-shop, key: SIDING_QUEUE_ORDERS_PASSWORD }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orders-worker
spec:
  scaleTargetRef:
    name: orders-worker
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 60
  advanced:
    scalingModifiers:
      formula: ready + inflight
      target: "100"
      metricType: AverageValue
  triggers:
    - name: ready
      type: metrics-api
      authenticationRef: { name: siding-shop }
      metadata:
        url: http://siding.default.svc:8080/v1/apps/shop/queues/orders
        valueLocation: counts.ready
        targetValue: "100"
        authMode: basic
    - name: inflight
      type: metrics-api
      authenticationRef: { name: siding-shop }
      metadata:
        url: http://siding.default.svc:8080/v1/apps/shop/queues/orders
        valueLocation: counts.in_flight
        targetValue: "100"
        authMode: basic
