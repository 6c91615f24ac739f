global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: draftgate       # the rules select this name
    # A server with API keys shows its models' names and its tenants' use to the admin key:
    # authorization: {credentials_file: /run/secrets/admin-key}
    static_configs:
      - targets: ["draftgate:8000"]
