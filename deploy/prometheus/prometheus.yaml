global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: draftgate       # the rules select this name
    static_configs:
      - targets: ["draftgate:8000"]
