apiVersion: v2
name: gradwire
description: Trains one model on many machines joined by ordinary Ethernet
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
