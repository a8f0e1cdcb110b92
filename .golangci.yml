version: "2"
run:
  build-tags: [rxe, nccl, netns, parity, python, tools]
linters:
  default: standard
  enable: [errorlint, misspell, nolintlint, unconvert]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
