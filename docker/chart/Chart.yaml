apiVersion: v2
name: mega
description: Keeps models in the cache of every node, and brings a model to its server before that starts
version: 0.1.0
appVersion: 0.1.0
# The first that runs an init container for the pod's life.
kubeVersion: ">=1.29.0-0"
