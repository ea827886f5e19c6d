// Preloaded, this makes the software device a small card, or one that fails.
//
// CARD_MIB is its memory. CARD_FAULT names a file: while that exists, the device is lost to an
// engine that has it, and absent to one that starts.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

static PFN_vkQueueSubmit real_submit;
static PFN_vkEnumeratePhysicalDevices real_list;
static PFN_vkGetPhysicalDeviceMemoryProperties2 real_memory;

static int is_lost(void) {
    return getenv("CARD_FAULT") && !access(getenv("CARD_FAULT"), F_OK);
}

static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *work, VkFence fence) {
    return is_lost() ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, work, fence);
}

static VkResult list(VkInstance instance, uint32_t *count, VkPhysicalDevice *devices) {
    return is_lost() ? VK_ERROR_INITIALIZATION_FAILED : real_list(instance, count, devices);
}

static void memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *found) {
    real_memory(device, found);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget = found->pNext;
    if (getenv("CARD_MIB") && budget) {
        budget->heapBudget[0] = (VkDeviceSize)atoi(getenv("CARD_MIB")) << 20;
        budget->heapUsage[0] = 0;
    }
}

#define REPLACE(function, ours)              \
    if (real && !strcmp(name, #function)) {  \
        real_##ours = (PFN_##function)real;  \
        return (PFN_vkVoidFunction)ours;     \
    }

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
    PFN_vkGetInstanceProcAddr find = dlsym(RTLD_NEXT, "vkGetInstanceProcAddr");
    PFN_vkVoidFunction real = find(instance, name);
    REPLACE(vkQueueSubmit, submit)
    REPLACE(vkEnumeratePhysicalDevices, list)
    REPLACE(vkGetPhysicalDeviceMemoryProperties2, memory)
    return real;
}
