/* A stand-in for libnvidia-ml.so.1, with the calls that the agent makes.
 *
 * Every call reads the file named by FAKE_NVML_STATE again, so a test can change the hardware
 * under a running agent. Its lines are `KEY VALUE`; tests/support/nvml.py writes them. A value of
 * `!N` makes the call fail with error N, and a missing key means "not supported".
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, SIZE = 256 };

typedef void *Gpu; /* its index plus one */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;

static int users;

static int look_up(const char *key, char *value) {
    const char *path = getenv("FAKE_NVML_STATE");
    FILE *state = path ? fopen(path, "r") : NULL;
    if (!state) return DRIVER_NOT_LOADED;
    char line[SIZE];
    size_t length = strlen(key);
    int status = NOT_SUPPORTED;
    while (fgets(line, SIZE, state)) {
        if (strncmp(line, key, length) || line[length] != ' ') continue;
        line[strcspn(line, "\n")] = 0;
        strcpy(value, line + length + 1);
        status = value[0] == '!' ? atoi(value + 1) : SUCCESS;
        break;
    }
    fclose(state);
    return status;
}

/* The value of `name`, or of `INDEX.name` for a GPU. */
static int text(Gpu gpu, const char *name, char *out, unsigned size) {
    char key[SIZE], value[SIZE] = "";
    if (!users) return UNINITIALIZED;
    if (gpu) snprintf(key, SIZE, "%d.%s", (int)(intptr_t)gpu - 1, name);
    int status = look_up(gpu ? key : name, value);
    snprintf(out, size, "%s", value);
    return status;
}

static int number(Gpu gpu, const char *name, unsigned *out) {
    char value[SIZE] = "";
    int status = text(gpu, name, value, SIZE);
    *out = atoi(value);
    return status;
}

static int far_end(Gpu gpu, unsigned link, char *out, unsigned size) {
    char name[32];
    snprintf(name, sizeof name, "link%u", link);
    return text(gpu, name, out, size);
}

int nvmlInitWithFlags(unsigned flags) {
    char value[SIZE];
    int status = look_up("driver", value);
    users += status == SUCCESS;
    return status;
}

int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(NULL, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number(NULL, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(NULL, "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) {
    unsigned unused;
    *gpu = (Gpu)(intptr_t)(index + 1);
    return number(*gpu, "handle", &unused);
}

int nvmlDeviceGetUUID(Gpu gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
int nvmlDeviceGetName(Gpu gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
int nvmlDeviceGetMinorNumber(Gpu gpu, unsigned *out) { return number(gpu, "minor", out); }
int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci *pci) { return text(gpu, "bus_id", pci->bus_id, 32); }

int nvmlDeviceGetMigMode(Gpu gpu, unsigned *current, unsigned *pending) {
    int status = number(gpu, "mig", current);
    *pending = *current;
    return status;
}

int nvmlDeviceGetMemoryInfo(Gpu gpu, Memory *memory) {
    unsigned mib;
    int status = number(gpu, "memory_mib", &mib);
    memory->total = memory->free = (unsigned long long)mib << 20;
    return status;
}

int nvmlDeviceGetCudaComputeCapability(Gpu gpu, int *major, int *minor) {
    char value[SIZE] = "";
    int status = text(gpu, "capability", value, SIZE);
    sscanf(value, "%d.%d", major, minor);
    return status;
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *active) {
    char end[SIZE] = "";
    int status = far_end(gpu, link, end, SIZE);
    *active = strcmp(end, "down") != 0;
    return status;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu gpu, unsigned link, unsigned *type) {
    char end[SIZE] = "";
    int status = far_end(gpu, link, end, SIZE);
    *type = strcmp(end, "switch") ? 0 : 2;
    return status;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu gpu, unsigned link, Pci *pci) {
    return far_end(gpu, link, pci->bus_id, 32);
}
