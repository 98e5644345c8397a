// What Huawei's torch_npu links to, and the drills never reach. One that returned success could
// send it into an endless loop.
#include <cstdio>
#include <cstdlib>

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

// It calls these as it starts, and they have nothing to act on here.
extern "C" void aclAppLog() {}

extern "C" int MsprofRegisterCallback() {
  return 0;
}

extern "C" int aclSetCompileopt() {
  return 0;
}
