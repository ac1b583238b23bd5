# DATA=/path/to/data TRAINER_IMAGE=my-trainer docker compose -f deploy/compose.yaml up
# The containers share the socket folder and nothing else. The trainer declares paths under /data without seeing them.
services:
  loaderd:
    image: loaderd:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      LOADERD_GROUP: "10001"
    volumes:
      - ${DATA:?the folder that holds the data}:/data:ro
      - sockets:/run/loaderd
      - cache:/var/cache/loaderd
    # Rings and the page cache are charged here. Half of this is the rings' budget.
    mem_limit: 8g
    restart: unless-stopped
    network_mode: none  # remove this if LOADERD_ROOT names a URL
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  trainer:
    image: ${TRAINER_IMAGE:?an image with your training code and loaderd}
    environment:
      LOADERD_ADDRESS: /run/loaderd
    group_add: ["10001"]
    volumes:
      - sockets:/run/loaderd
    depends_on:
      loaderd:
        condition: service_healthy

volumes:
  sockets:
  cache:
