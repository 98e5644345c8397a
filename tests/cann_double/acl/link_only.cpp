// What Huawei's torch_npu links to, and the drills never reach. One that returned success could
// send it into an endless loop.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define LINK_ONLY(name)                                                \
  extern "C" void name() {                                             \
    std::fputs("cann double refused: " #name " is missing\n", stderr); \
    std::abort();                                                      \
  }

LINK_ONLY(MsprofGetHashId)
LINK_ONLY(MsprofReportAdditionalInfo)
LINK_ONLY(MsprofReportApi)
LINK_ONLY(MsprofReportCompactInfo)
LINK_ONLY(MsprofSysCycleTime)
LINK_ONLY(aclCreateDataBuffer)
LINK_ONLY(aclCreateTensorDesc)
LINK_ONLY(aclDestroyDataBuffer)
LINK_ONLY(aclDestroyTensorDesc)
LINK_ONLY(aclGetTensorDescDimV2)
LINK_ONLY(aclGetTensorDescFormat)
LINK_ONLY(aclGetTensorDescNumDims)
LINK_ONLY(aclGetTensorDescType)
LINK_ONLY(aclSetTensorDescName)
LINK_ONLY(aclSetTensorFormat)
LINK_ONLY(aclSetTensorPlaceMent)
LINK_ONLY(aclSetTensorShape)
LINK_ONLY(aclopCompileAndExecute)
LINK_ONLY(aclopCreateAttr)
LINK_ONLY(aclopDestroyAttr)
LINK_ONLY(aclopSetAttrBool)
LINK_ONLY(aclopSetAttrDataType)
LINK_ONLY(aclopSetAttrFloat)
LINK_ONLY(aclopSetAttrInt)
LINK_ONLY(aclopSetAttrListBool)
LINK_ONLY(aclopSetAttrListFloat)
LINK_ONLY(aclopSetAttrListInt)
LINK_ONLY(aclopSetAttrListListInt)
LINK_ONLY(aclopSetAttrString)
LINK_ONLY(aclrtBinaryGetFunction)
LINK_ONLY(aclrtBinaryLoadFromData)
LINK_ONLY(aclrtGetFunctionAddr)
LINK_ONLY(aclrtMemExportToShareableHandle)
LINK_ONLY(aclrtMemImportFromShareableHandle)
LINK_ONLY(aclrtMemSetPidToShareableHandle)
LINK_ONLY(rtDevBinaryRegister)
LINK_ONLY(rtFunctionRegister)
LINK_ONLY(rtGetC2cCtrlAddr)
LINK_ONLY(rtKernelLaunch)

// Only a warning, with ASCEND_GLOBAL_LOG_LEVEL=2, tells for want of which function the package
// turns to the ones above.
extern "C" void aclAppLog(int, const char*, const char*, unsigned, const char* pattern, ...) {
  if (!std::strstr(pattern, "Will call")) return;
  va_list arguments;
  va_start(arguments, pattern);
  std::fprintf(stderr, "cann double lacks %s\n", va_arg(arguments, const char*));
  va_end(arguments);
}

// It calls these as it starts, and they have nothing to act on here.
extern "C" int MsprofRegisterCallback() {
  return 0;
}

extern "C" int aclSetCompileopt() {
  return 0;
}
